"""Phi-3 and Phi-4: LLaMA with fused matrices, a rope for a part of each head, and LongRoPE."""

from dataclasses import replace

from ...nn import Decoder, GatedFeedForward, SelfAttention, Values, Weight, setting
from ...nn.rope_keys import ORIGINAL, SHARE, RopeKeys


class Phi3(Decoder):
    name = "phi3"
    hf = Decoder.hf.extend(
        model_types=("phi3",),
        class_name="Phi3ForCausalLM",
        defaults={"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5},
        harmless=("full_attn_mod", "interpolate_factor"),
    )
    rope_halves = True
    rope_scalings = ("linear", "longrope")
    hf_rope_keys = RopeKeys(kinds={"su": "longrope", "yarn": "longrope"})

    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one
    rotary_size: int = setting(gguf="rope.dimension_count", default=lambda config: config.head_size)

    def attention(self, index: int) -> SelfAttention:
        heads = self.heads(index)
        width = self.embedding_length
        matrices = [
            Weight(
                "attn_qkv", (heads.query_width + 2 * heads.key_width, width), "self_attn.qkv_proj"
            ),
            Weight("attn_output", (width, heads.query_width), "self_attn.o_proj"),
        ]
        return replace(super().attention(index), matrices=matrices)

    def feed_forward(self, index: int) -> GatedFeedForward:
        return GatedFeedForward.fused(self.embedding_length, self.feed_forward_length)

    def to_hf(self) -> Values:
        is_scaled = self.rope_scaling == "longrope"
        original = self.rope_original_context_length if is_scaled else self.context_length
        return super().to_hf() | {SHARE: self.rope_to_hf()[SHARE], ORIGINAL: original}
