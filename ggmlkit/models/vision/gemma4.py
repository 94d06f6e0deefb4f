"""Gemma 4's eyes: Gemma's layer on a picture that is fitted to a budget of tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from ...checkpoint import Checkpoint, Tensor
from ...errors import UnsupportedError
from ...graph.ops import Attention
from ...images.patches import Grid
from ...images.sizes import Size, filling
from ...nn import (
    IDENTITY,
    Block,
    Gap,
    GatedFeedForward,
    Keys,
    Module,
    SettingError,
    Values,
    Weight,
    head_norms,
    setting,
)
from ...nn.attention import Heads
from ...nn.blocks import Chain, Linear
from ...nn.norms import UnlearnedRmsNorm
from ...nn.patch_layers import GATED_ACTIVATIONS, POSITION_ROWS, Mean
from ...nn.rotary_tower import RotaryTower
from ...nn.rules import Whole
from ...nn.tower import ENCODED, PROCESSOR, VISION, Pieces
from ...quant import Array
from .gemma4_layers import (
    LINEAR,
    AxialAttention,
    CentredPatches,
    ClippedBlock,
    ClippingWeights,
    Standardise,
)

if TYPE_CHECKING:
    from PIL.Image import Image

START = "<|image>"
END = "<image|>"
PLACEHOLDER = "<|image|>"
POSITIONS = "v.position_embd.weight"
MUTUAL = "text_config.use_bidirectional_attention"
MOST_TOKENS = 1120
CAUSAL_WIDTHS = (1536, 2560)  # by which llama.cpp knows the models that have no mutual attention
_AUDIO_ROLES = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}


class Gemma4Vision(RotaryTower):
    name = "gemma4_vision"
    projector_type = "gemma4v"
    wholes = (Whole("gemma4", "gemma4", "Gemma4ForConditionalGeneration"),)
    hf = RotaryTower.hf.extend(
        fixed={f"{VISION}.attention_bias": (False,)},
        harmless=(
            "max_position_embeddings",
            "default_output_length",
            "global_head_dim",
            "image_seq_length",
        ),
    )
    gguf = RotaryTower.gguf.extend(harmless=("vision.image_size",))
    hf_tower = "model.vision_tower."
    hf_layers = "encoder.layers."
    activations = GATED_ACTIVATIONS
    normalises_by_default = False
    weights_type = ClippingWeights
    marker = placeholder = PLACEHOLDER
    token_keys: ClassVar = {
        "boi_token_id": START,
        "eoi_token_id": END,
        "video_token_id": "<|video|>",
        "audio_token_id": "<|audio|>",
    }
    token_roles: ClassVar = {
        "boi_token": START,
        "eoi_token": END,
        "image_token": PLACEHOLDER,
        **_AUDIO_ROLES,
    }

    norm_eps: float = setting(hf=f"{VISION}.rms_norm_eps")
    activation: str = setting(hf=f"{VISION}.hidden_activation")
    merge: int = setting(
        gguf="vision.projector.scale_factor", hf=f"{VISION}.pooling_kernel_size", default=3
    )
    mean: tuple[float, ...] = setting(default=(0.0,) * 3)
    std: tuple[float, ...] = setting(default=(1.0,) * 3)
    rope_base: float = setting(default=100.0)
    kv_head_count: int = setting(
        hf=f"{VISION}.num_key_value_heads", default=lambda config: config.head_count
    )
    head_size: int = setting(
        hf=f"{VISION}.head_dim", default=lambda config: config.embedding_length // config.head_count
    )
    position_count: int = setting(hf=f"{VISION}.position_embedding_size", measured=(POSITIONS, 1))
    clipped: bool = setting(hf=f"{VISION}.use_clipped_linears", default=False)
    standardised: bool = setting(hf=f"{VISION}.standardize", default=False)
    most_tokens: int = setting(hf=f"{PROCESSOR}.max_soft_tokens", default=280, minor=True)
    mutual: bool = setting(default=True, minor=True)  # in the layers with a window

    def check(self) -> None:
        super().check()
        if self.head_count % self.kv_head_count:
            raise SettingError(f"{self.head_count} heads cannot share {self.kv_head_count} keys")
        if self.most_tokens > MOST_TOKENS:
            raise SettingError(f"a picture has at most {MOST_TOKENS:,} tokens")

    @classmethod
    def implied_by(cls, language: Checkpoint) -> Values:
        is_small = language.config.get("layer_input_length")  # as E2B and E4B are
        return super().implied_by(language) | {"mutual": not is_small}

    @property
    def heads(self) -> Heads:
        return Heads(self.head_count, self.kv_head_count, self.head_size)

    def embedding(self) -> Module:
        shape = (2, self.position_count, self.embedding_length)
        hf = "patch_embedder.position_embedding_table"
        return CentredPatches(self.kernel(None), Weight("position_embd", shape, hf, hf_suffix=""))

    def _attention(self) -> Module:
        queries = (self.heads.query_width, self.embedding_length)
        keys = (self.heads.key_width, self.embedding_length)
        matrices = [
            Weight("attn_q", queries, f"self_attn.q_proj{LINEAR}"),
            Weight("attn_k", keys, f"self_attn.k_proj{LINEAR}"),
            Weight("attn_v", keys, f"self_attn.v_proj{LINEAR}"),
            Weight("attn_out", queries[::-1], f"self_attn.o_proj{LINEAR}"),
        ]
        norms = head_norms(self.head_size, self.norm_eps)
        return AxialAttention(
            heads=self.heads, matrices=matrices, norms=norms, scale=1.0, eps=self.norm_eps
        )

    def block(self, index: int) -> Module:
        names = (f"gate_proj{LINEAR}", f"up_proj{LINEAR}", f"down_proj{LINEAR}")
        gated = GatedFeedForward.of(
            self.embedding_length, self.feed_forward_length, hf_matrices=names
        )
        return (ClippedBlock if self.clipped else Block)(
            mixer_norm=self.rms_norm("ln1", "input_layernorm"),
            mixer=self._attention(),
            mixer_post_norm=self.rms_norm("attn_post_norm", "post_attention_layernorm"),
            ffn_norm=self.rms_norm("ln2", "pre_feedforward_layernorm"),
            feed_forward=replace(gated, activation=GATED_ACTIVATIONS[self.activation]),
            ffn_post_norm=self.rms_norm("ffn_post_norm", "post_feedforward_layernorm"),
        )

    def projectors(self) -> dict[str, Module]:
        width = self.embedding_length
        hf = "model.embed_vision.embedding_projection"
        projector = Chain(
            Mean(self.merge**2, gain=width**0.5),
            Standardise(width, self.hf_tower) if self.standardised else IDENTITY,
            UnlearnedRmsNorm(width, self.norm_eps),
            Linear(Weight("mm.input_projection", (self.output_length, width), hf)),
        )
        return {ENCODED: projector}

    def turns(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        return super().turns(columns, rows)

    def position_inputs(self, grid: Grid, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        rows, columns = grid.places()
        table = tensors[POSITIONS]
        learned = table.take(columns.tolist()) + table.take((self.position_count + rows).tolist())
        return super().position_inputs(grid, tensors) | {POSITION_ROWS: learned}

    def pieces(self, picture: "Image") -> Pieces:
        size = filling(Size(*picture.size), self.unit, self.most_tokens)
        if max(size) > self.position_count * self.patch_size:
            raise UnsupportedError("it is too oblong for the tower's table of positions. Crop it.")
        return [START, picture.resize(size, self.resample), END]

    def is_mutual(self, attention: Attention) -> bool:
        return self.mutual and attention.window is not None

    @property
    def most_mutual_tokens(self) -> int:
        return self.most_tokens if self.mutual else 0

    def stand_in(self, language: Checkpoint) -> int | None:
        return (language.vocabulary and language.vocabulary.pad) or 0

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        processor = keys.part_at(PROCESSOR)
        processor.expect("patch_size", self.patch_size)
        processor.expect("pooling_kernel_size", self.merge)
        text, key = keys.locate(MUTUAL)
        return super().from_hf(keys, tensors) | {"mutual": text.get(key, "") == "vision"}

    def to_hf(self) -> Values:
        return super().to_hf() | {
            MUTUAL: "vision" if self.mutual else None,
            f"{PROCESSOR}.image_processor_type": "Gemma4ImageProcessor",
            f"{PROCESSOR}.patch_size": self.patch_size,
            f"{PROCESSOR}.pooling_kernel_size": self.merge,
        }

    def processor_keys(self) -> Values:
        return {
            "processor_class": "Gemma4Processor",
            "image_seq_length": self.most_tokens,
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        }

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {
            "clipped": "v.blk.0.attn_q.input_min" in tensors,
            "standardised": "v.std_bias" in tensors,
        }

    def to_gguf(self) -> Values:
        keys = super().to_gguf()
        keys["vision.projector_type"] = keys.pop("projector_type")  # sound has one of its own
        return keys | {"vision.image_size": 224}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        if self.mutual == (self.output_length in CAUSAL_WIDTHS):
            cause = "llama.cpp tells by the model's width whether a picture's tokens see each other"
            yield Gap(f"{cause}, and tells it wrongly for this one", is_minor=True)
