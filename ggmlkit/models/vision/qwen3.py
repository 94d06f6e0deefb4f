"""The tower of Qwen3-VL, Qwen 3.5 and Qwen 4: GPT-2's layer with rope, and stretched positions.

In Qwen3-VL some of its layers also feed the language model's first ones, which is called deepstack.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from ...checkpoint import Checkpoint, Tensor
from ...images.patches import Grid, stretched
from ...nn import Block, FeedForward, Keys, Module, Rope, SettingError, Values, Weight, setting
from ...nn.blocks import Chain
from ...nn.patch_layers import ACTIVATIONS, POSITION_ROWS, PatchAttention
from ...nn.rules import Whole
from ...nn.tower import ENCODED, VISION
from ...nn.transformer import EMBEDDED, LAYER_RESULT
from ...quant import Array
from .qwen import QwenTower, TwoFrames

POSITIONS = "v.position_embd.weight"
IS_TAPPED = "vision.is_deepstack_layers"


def _whole(family: str, model_type: str, stem: str) -> Whole:
    class_name = f"{stem}ForConditionalGeneration"
    return Whole(family, model_type, class_name, text_type=f"{model_type}_text")


class Qwen3Vision(QwenTower):
    name = "qwen3_vision"
    projector_type = "qwen3vl_merger"
    wholes = (
        _whole("qwen3vl", "qwen3_vl", "Qwen3VL"),
        _whole("qwen3vlmoe", "qwen3_vl_moe", "Qwen3VLMoe"),
        _whole("qwen35", "qwen3_5", "Qwen3_5"),
        _whole("qwen35moe", "qwen3_5_moe", "Qwen3_5Moe"),
        _whole("qwen4", "qwen4", "Qwen4"),
        _whole("qwen4exp", "qwen4_exp", "Qwen4Exp"),
        _whole("qwen4exp", "qwen4_moe", "Qwen4Moe"),
    )
    hf_tower = "model.visual."

    embedding_length: int = setting(default=1152)
    layer_count: int = setting(default=27)
    patch_size: int = setting(default=16)
    merge: int = setting(gguf="vision.spatial_merge_size")
    min_pixels: int = setting(default=65536)
    max_pixels: int = setting(default=16777216)
    position_count: int = setting(hf=f"{VISION}.num_position_embeddings", measured=(POSITIONS, 0))
    tapped_layers: tuple[int, ...] = setting(
        hf=f"{VISION}.deepstack_visual_indexes", default=(), may_be_zero=True
    )

    def check(self) -> None:
        super().check()
        if self.side**2 != self.position_count:
            raise SettingError(f"its {self.position_count} positions are no square")
        if list(self.tapped_layers) != sorted({*self.tapped_layers} & {*range(self.layer_count)}):
            raise SettingError(f"it cannot tap the layers {self.tapped_layers!s:.40}")

    @property
    def side(self) -> int:
        return math.isqrt(self.position_count)

    def embedding(self) -> Module:
        shape = (self.position_count, self.embedding_length)
        return TwoFrames(self.kernel(None, bias=True), Weight("position_embd", shape, "pos_embed"))

    def block(self, index: int) -> Module:
        width = self.embedding_length
        hidden = self.feed_forward_length
        matrices = [
            Weight("attn_qkv", (3 * width, width), "attn.qkv", bias=True),
            Weight("attn_out", (width, width), "attn.proj", bias=True),
        ]
        rope = Rope(self.angles, halves=True)
        return Block(
            mixer_norm=self.layer_norm("ln1", "norm1"),
            mixer=PatchAttention(heads=self.heads, matrices=matrices, rope=rope),
            ffn_norm=self.layer_norm("ln2", "norm2"),
            feed_forward=FeedForward(
                Weight("ffn_up", (hidden, width), "mlp.linear_fc1", bias=True),
                Weight("ffn_down", (width, hidden), "mlp.linear_fc2", bias=True),
                ACTIVATIONS[self.activation],
            ),
        )

    def last_norm(self) -> Module:
        return self.layer_norm("v.post_ln", f"{self.hf_tower}merger.norm")

    def _tap(self, number: int, layer: int) -> Module:
        ours = f"v.deepstack.{layer}"
        hf = f"deepstack_merger_list.{number}"
        norm = self.layer_norm(f"{ours}.norm", f"{self.hf_tower}{hf}.norm", self.merged_length)
        names = (f"{ours}.fc1", f"{ours}.fc2"), (f"{hf}.linear_fc1", f"{hf}.linear_fc2")
        return Chain(norm, self.merger(*names))

    def projectors(self) -> dict[str, Module]:
        found: dict[str, Module] = {
            ENCODED: self.merger(("mm.0", "mm.2"), ("merger.linear_fc1", "merger.linear_fc2"))
        }
        for number, layer in enumerate(self.tapped_layers):
            found[f"{LAYER_RESULT}-{layer}"] = self._tap(number, layer)
        return found

    def entries(self) -> Sequence[str]:
        return [EMBEDDED, *(f"{LAYER_RESULT}-{n}" for n in range(len(self.tapped_layers)))]

    def position_inputs(self, grid: Grid, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        table = tensors[POSITIONS].numpy().reshape(self.side, self.side, -1)
        fitted = stretched(table, grid.rows * self.merge, grid.columns * self.merge)
        return super().position_inputs(grid, tensors) | {POSITION_ROWS: fitted[grid.places()]}

    def misfits(self, language: Checkpoint) -> Iterator[str]:
        yield from super().misfits(language)
        taps = len(self.tapped_layers)
        taken = min(language.config.get("deepstack_layers", 0), language.config["layer_count"])
        if taps != taken:
            yield f"it feeds {taps} of the model's layers, and the model takes that in {taken}"

    def processor_keys(self) -> Values:
        return {"processor_class": "Qwen3VLProcessor"}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        layers = tuple(n for n, is_tapped in enumerate(keys.items(IS_TAPPED, bool)) if is_tapped)
        return super().from_gguf(keys, tensors) | {"tapped_layers": layers}

    def to_gguf(self) -> Values:
        return super().to_gguf() | {
            "vision.image_size": self.side * self.patch_size,
            IS_TAPPED: tuple(index in self.tapped_layers for index in range(self.layer_count)),
        }
