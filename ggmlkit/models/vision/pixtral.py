"""Mistral's eyes: LLaMA's layer on a picture of any size, with a token after each line."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.names import EMBEDDING
from ...checkpoint.views import regrouped
from ...errors import UnsupportedError
from ...images.sizes import Size, within_edge
from ...nn import (
    Block,
    FeedForward,
    GatedFeedForward,
    Keys,
    Module,
    RmsNorm,
    Rope,
    SettingError,
    Values,
    Weight,
    setting,
)
from ...nn.blocks import Chain, Linear
from ...nn.patch_layers import ACTIVATIONS, GATED_ACTIVATIONS, PatchAttention, PatchEmbedding
from ...nn.rope import frequencies
from ...nn.rotary_tower import RotaryTower
from ...nn.rules import Whole
from ...nn.tower import CLIP_MEAN, CLIP_STD, ENCODED, MAX_SIDE, PROCESSOR, VISION, Pieces
from ...quant import Array, Floats

if TYPE_CHECKING:
    from PIL.Image import Image

BREAK = "[IMG_BREAK]"
BREAK_ROW = "v.token_embd.img_break"
_PROJECTOR = "multi_modal_projector."


class Pixtral(RotaryTower):
    name = "pixtral"
    projector_type = "pixtral"
    wholes = tuple(
        Whole(family, "mistral3", "Mistral3ForConditionalGeneration", "language_model.model.")
        for family in ("mistral3", "mistral4", "llama")
    )
    hf = RotaryTower.hf.extend(
        fixed={"vision_feature_layer": (-1,)},
        harmless=("head_dim", "vocab_size", f"{PROCESSOR}.patch_size"),
    )
    hf_tower = "vision_tower."
    hf_layers = "transformer.layers."
    activations = GATED_ACTIVATIONS
    usual_gelu = "gelu"
    marker = placeholder = "[IMG]"
    line_breaks = BREAK

    norm_eps: float = setting(default=1e-5)
    activation: str = setting(default="gelu")
    image_size: int = setting(gguf="vision.image_size", hf=f"{VISION}.image_size", default=1540)
    merge: int = setting(gguf="vision.spatial_merge_size", hf="spatial_merge_size", default=2)
    placeholder_id: int | None = setting(hf="image_token_index")
    mean: tuple[float, ...] = setting(default=CLIP_MEAN)
    std: tuple[float, ...] = setting(default=CLIP_STD)
    longest_edge: int = setting(
        gguf="vision.preproc_image_size", default=lambda config: config.image_size, minor=True
    )
    projector_eps: float = setting(default=1e-5, minor=True)
    projector_activation: str = setting(hf="projector_hidden_act", default="gelu", minor=True)
    projector_bias: bool = setting(hf="multimodal_projector_bias", default=False)

    def check(self) -> None:
        super().check()
        if self.projector_activation not in ACTIVATIONS:
            raise SettingError(f"its projector cannot have {self.projector_activation!r:.40}")
        if self.longest_edge > MAX_SIDE:
            raise SettingError(f"a picture cannot have a side of {self.longest_edge:,}")

    @classmethod
    def implied_by(cls, language: Checkpoint) -> Values:
        return super().implied_by(language) | {"projector_eps": language.config["norm_eps"]}

    def embedding(self) -> Module:
        return Chain(PatchEmbedding(self.kernel("patch_conv")), self.rms_norm("pre_ln", "ln_pre"))

    def block(self, index: int) -> Module:
        width = self.embedding_length
        rope_order = regrouped(2, self.heads.size // 2)
        matrices = [
            Weight("attn_q", (width, width), "attention.q_proj", rope_order),
            Weight("attn_k", (width, width), "attention.k_proj", rope_order),
            Weight("attn_v", (width, width), "attention.v_proj"),
            Weight("attn_out", (width, width), "attention.o_proj"),
        ]
        gated = GatedFeedForward.of(width, self.feed_forward_length, hf="feed_forward")
        return Block(
            mixer_norm=self.rms_norm("ln1", "attention_norm"),
            mixer=PatchAttention(heads=self.heads, matrices=matrices, rope=Rope(self.angles)),
            ffn_norm=self.rms_norm("ln2", "ffn_norm"),
            feed_forward=replace(gated, activation=GATED_ACTIVATIONS[self.activation]),
        )

    def last_norm(self) -> Module:
        gain = Weight("mm.input_norm", (self.embedding_length,), f"{_PROJECTOR}norm")
        return RmsNorm(gain, self.projector_eps)

    def projectors(self) -> dict[str, Module]:
        width = self.embedding_length
        out = self.output_length
        merging = f"{_PROJECTOR}patch_merger.merging_layer"
        feed_forward = FeedForward(
            Weight("mm.1", (out, width), f"{_PROJECTOR}linear_1", bias=self.projector_bias),
            Weight("mm.2", (out, out), f"{_PROJECTOR}linear_2", bias=self.projector_bias),
            ACTIVATIONS[self.projector_activation],
        )
        merger = Linear(Weight("mm.patch_merger", (width, self.merged_length), merging))
        return {ENCODED: Chain(merger, feed_forward)}

    def weights(self) -> list[Weight]:
        repeated = Weight(BREAK_ROW, (self.output_length,), optional=True, suffix="")
        return [*super().weights(), repeated]

    def turns(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        """The two axes take the frequencies by turns."""
        speeds = frequencies(self.rope_base, self.heads.size)
        return np.outer(rows, speeds[::2]), np.outer(columns, speeds[1::2])

    def merged(self, rows: Floats) -> Floats:
        """Each channel's patches lie together."""
        by_token = rows.reshape(-1, self.merge**2, self.embedding_length)
        return by_token.swapaxes(1, 2).reshape(-1, self.merged_length)

    def pieces(self, picture: "Image") -> Pieces:
        size = within_edge(Size(*picture.size), self.unit, self.longest_edge)
        return [picture.resize(size, self.resample), "[IMG_END]"]

    def language_tensors(self, language: Checkpoint) -> dict[str, Tensor]:
        """libmtmd takes a picture as embeddings alone, so it needs that of the line break."""
        token = language.require_vocabulary().ids.get(BREAK)
        if token is None:
            raise UnsupportedError(f"the vocabulary has no {BREAK}. Give one with --tokenizer.")
        return {BREAK_ROW: Tensor.of(language.tensors[EMBEDDING].take([token])[0], BREAK_ROW)}

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        longest = keys.part_at(PROCESSOR).part_at("size").size("longest_edge", self.longest_edge)
        return super().from_hf(keys, tensors) | {"longest_edge": longest}

    def to_hf(self) -> Values:
        return super().to_hf() | {
            f"{VISION}.model_type": "pixtral",
            f"{PROCESSOR}.image_processor_type": "PixtralImageProcessor",
            f"{PROCESSOR}.size": {"longest_edge": self.longest_edge},
            f"{PROCESSOR}.patch_size": self.patch_size,
        }

    def processor_keys(self) -> Values:
        sizes = {"patch_size": self.patch_size, "spatial_merge_size": self.merge}
        return {"processor_class": "PixtralProcessor", **sizes}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {"projector_bias": "mm.1.bias" in tensors}
