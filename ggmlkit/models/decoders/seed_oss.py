"""Seed-OSS: LLaMA with biases on the queries, keys and values."""

from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Block, Decoder, Keys, SelfAttention, Values, setting


class SeedOss(Decoder):
    name = "seed_oss"
    hf = Decoder.hf.extend(
        model_types=("seed_oss",),
        class_name="SeedOssForCausalLM",
        defaults={"max_position_embeddings": 524288, "num_key_value_heads": 8, "head_dim": 128},
    )
    rope_halves = True
    sliding_window: int | None = setting(gguf=False, hf=None)
    qkv_bias: bool = setting(hf="attention_bias", default=True)

    def block(self, index: int) -> Block:
        norm = self.norm("post_attention_norm", "post_attention_layernorm")
        return replace(super().block(index), ffn_norm=norm)

    def attention(self, index: int) -> SelfAttention:
        matrices = self.attention_matrices(index, qkv_bias=self.qkv_bias)
        return replace(super().attention(index), matrices=matrices)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {"qkv_bias": "blk.0.attn_q.bias" in tensors}
