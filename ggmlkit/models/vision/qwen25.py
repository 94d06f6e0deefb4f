"""Qwen2.5-VL's tower: LLaMA's layer with biases. In most layers a patch sees only its window."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...images.patches import Grid
from ...images.sizes import Size
from ...nn import (
    Block,
    GatedFeedForward,
    Keys,
    Module,
    Packing,
    Rope,
    SettingError,
    Values,
    Weight,
    setting,
)
from ...nn.packing import splitting, splitting_vector
from ...nn.patch_layers import GATED_ACTIVATIONS, WHOLE_BOUNDS, WINDOW_BOUNDS, PatchAttention
from ...nn.rules import Whole
from ...nn.tower import CLIP_MEAN, CLIP_STD, ENCODED, VISION
from ...quant import Array
from .qwen import QwenTower, TwoFrames

PERIOD = "vision.n_wa_pattern"
_INPUTS = ("attn_q", "attn_k", "attn_v")


class _FusedInFolder(PatchAttention):
    def packings(self) -> list[Packing]:
        shape = self.matrices[0].shape
        return [
            splitting("attn.qkv.weight", {f"{name}.weight": shape for name in _INPUTS}),
            splitting_vector("attn.qkv.bias", {f"{name}.bias": shape[0] for name in _INPUTS}),
        ]


class Qwen25Vision(QwenTower):
    name = "qwen25_vision"
    projector_type = "qwen2.5vl_merger"
    wholes = (
        Whole(
            "qwen2vl",
            "qwen2_5_vl",
            "Qwen2_5_VLForConditionalGeneration",
            "model.",
            "qwen2_5_vl_text",
        ),
    )
    hf_tower = "visual."
    activations = GATED_ACTIVATIONS

    layer_count: int = setting(default=32)
    activation: str = setting(default="silu")
    patch_size: int = setting(default=14)
    mean: tuple[float, ...] = setting(default=CLIP_MEAN)
    std: tuple[float, ...] = setting(default=CLIP_STD)
    min_pixels: int = setting(default=3136)
    max_pixels: int = setting(default=12845056)
    window: int = setting(hf=f"{VISION}.window_size", default=112)  # in pixels
    whole_layers: tuple[int, ...] = setting(
        hf=f"{VISION}.fullatt_block_indexes", default=(7, 15, 23, 31), may_be_zero=True
    )

    def check(self) -> None:
        super().check()
        self.whole_layers = tuple(sorted(set(self.whole_layers) & set(range(self.layer_count))))
        if self.window < self.unit:
            raise SettingError(f"a window of {self.window} pixels holds no token")

    def embedding(self) -> Module:
        return TwoFrames(self.kernel(None))

    def block(self, index: int) -> Module:
        width = self.embedding_length
        inputs = [Weight(name, (width, width), bias=True) for name in _INPUTS]
        attention = _FusedInFolder(
            heads=self.heads,
            matrices=[*inputs, Weight("attn_out", (width, width), "attn.proj", bias=True)],
            rope=Rope(self.angles, halves=True),
            bounds=WHOLE_BOUNDS if index in self.whole_layers else WINDOW_BOUNDS,
        )
        gated = GatedFeedForward.of(width, self.feed_forward_length, bias=True)
        return Block(
            mixer_norm=self.rms_norm("ln1", "norm1"),
            mixer=attention,
            ffn_norm=self.rms_norm("ln2", "norm2"),
            feed_forward=replace(gated, activation=GATED_ACTIVATIONS[self.activation]),
        )

    def last_norm(self) -> Module:
        return self.rms_norm("v.post_ln", "visual.merger.ln_q")

    def projectors(self) -> dict[str, Module]:
        return {ENCODED: self.merger(("mm.0", "mm.2"), ("merger.mlp.0", "merger.mlp.2"))}

    def grid(self, view: Size) -> Grid:
        return super().grid(view)._replace(window=self.window // self.unit)

    def position_inputs(self, grid: Grid, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        return super().position_inputs(grid, tensors) | {WINDOW_BOUNDS: grid.bounds()}

    def processor_keys(self) -> Values:
        return {"processor_class": "Qwen2_5_VLProcessor"}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        period = keys.size(PERIOD)
        layers = tuple(range(period - 1, self.layer_count, period))
        return super().from_gguf(keys, tensors) | {"whole_layers": layers}

    def to_gguf(self) -> Values:
        period = min(self.whole_layers, default=self.layer_count) + 1
        return super().to_gguf() | {PERIOD: period, "vision.image_size": 560}  # for a warm-up
