"""GLM-4 and GLM-Z1: four norms a layer, fused gate and up, and rope for half of each head."""

from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Block, Decoder, GatedFeedForward, Keys, SelfAttention, Values, setting
from ...nn.rope_keys import SHARE


class Glm4(Decoder):
    name = "glm4"
    hf = Decoder.hf.extend(
        model_types=("glm4",),
        class_name="Glm4ForCausalLM",
        defaults={
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1.5625e-7,
            "num_key_value_heads": 2,
            "head_dim": 128,
            SHARE: 0.5,
        },
    )
    folder_halves = False
    sliding_window: int | None = setting(gguf=False, hf=None)
    rotary_size: int = setting(gguf="rope.dimension_count", default=lambda config: config.head_size)
    qkv_bias: bool = setting(hf="attention_bias", default=True)

    def block(self, index: int) -> Block:
        return replace(
            super().block(index),
            mixer_post_norm=self.norm("post_attention_norm", "post_self_attn_layernorm"),
            ffn_post_norm=self.norm("post_ffw_norm", "post_mlp_layernorm"),
        )

    def attention(self, index: int) -> SelfAttention:
        matrices = self.attention_matrices(index, qkv_bias=self.qkv_bias)
        return replace(super().attention(index), matrices=matrices)

    def feed_forward(self, index: int) -> GatedFeedForward:
        return GatedFeedForward.fused(self.embedding_length, self.feed_forward_length)

    def to_hf(self) -> Values:
        return super().to_hf() | {SHARE: self.rope_to_hf()[SHARE]}

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {"qkv_bias": "blk.0.attn_q.bias" in tensors}
