"""Phi-3 and Phi-4: LLaMA with fused matrices, a rope that may turn only part of a head, and LongRoPE."""

from ..graph.ops import Node, SwiGlu
from .base import Decoder, Keys, Layer, Names, Values, Weight, setting
from .base.rope_keys import ORIGINAL

SHARE = "partial_rotary_factor"


class Phi3(Decoder):
    names = Names("phi3", hf=("phi3",), hf_class="Phi3ForCausalLM")
    rope_halves = True
    rope_scalings = ("linear", "longrope")
    hf_rope_aliases = {"su": "longrope", "yarn": "longrope"}
    hf_defaults = {"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5}
    hf_harmless = ("full_attn_mod", "interpolate_factor")

    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one
    rotary_size: int = setting(gguf="rope.dimension_count", default=lambda config: config.head_size)

    @property
    def rotated_size(self) -> int:
        return self.rotary_size

    def attention_weights(self, **biases: bool) -> list[Weight]:
        width = self.embedding_length
        return [
            Weight("attn_qkv", (self.query_width + 2 * self.key_width, width), "self_attn.qkv_proj"),
            Weight("attn_output", (width, self.query_width), "self_attn.o_proj"),
        ]

    def feed_forward_weights(self, **biases: bool) -> list[Weight]:
        width, hidden = self.embedding_length, self.feed_forward_length
        return [
            Weight("ffn_up", (2 * hidden, width), "mlp.gate_up_proj"),
            Weight("ffn_down", (width, hidden), "mlp.down_proj"),
        ]

    def feed_forward(self, x: Node, w: Layer) -> Node:
        gate, up = (x @ w["ffn_up"]).split(self.feed_forward_length, self.feed_forward_length)
        return SwiGlu(gate, up) @ w["ffn_down"]

    def rope_from_hf(self, rope: Keys, keys: Keys) -> Values:
        return super().rope_from_hf(rope, keys) | self.rotary_size_from_hf(rope, keys, SHARE)

    def rope_to_hf(self) -> Values:
        return super().rope_to_hf() | {SHARE: self.rotary_share()}

    def to_hf(self) -> Values:
        original = self.rope_original_context_length if self.rope_scaling == "longrope" else self.context_length
        return super().to_hf() | {SHARE: self.rotary_share(), ORIGINAL: original}
