"""Granite: LLaMA with constant factors on the embedding, scores, branches and logits."""

from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import (
    Block,
    Decoder,
    Embedding,
    GatedFeedForward,
    Keys,
    LanguageHead,
    SelfAttention,
    Values,
    setting,
)


class Granite(Decoder):
    name = "granite"
    hf = Decoder.hf.extend(
        model_types=("granite",),
        class_name="GraniteForCausalLM",
        defaults={"attention_multiplier": 1.0},
    )
    gguf = Decoder.gguf.extend(
        fixed={"rope.scaling.finetuned": (True,)},  # llama.cpp takes false for "no rope"
        required=("logit_scale",),
    )
    rope_scalings = ("linear", "llama3", "yarn")

    sliding_window: int | None = setting(gguf=False, hf=None)
    embedding_scale: float = setting(gguf=True, hf="embedding_multiplier", default=1.0)
    attention_scale: float = setting(
        gguf="attention.scale",
        hf="attention_multiplier",
        default=lambda config: config.head_size**-0.5,
    )
    residual_scale: float = setting(gguf=True, hf="residual_multiplier", default=1.0)
    logit_divisor: float = setting(gguf="logit_scale", hf="logits_scaling", default=1.0)
    attention_bias: bool = setting(hf="attention_bias", default=False)
    feed_forward_bias: bool = setting(hf="mlp_bias", default=False)

    def embedding(self) -> Embedding:
        return replace(super().embedding(), scale=self.embedding_scale)

    def block(self, index: int) -> Block:
        return replace(super().block(index), residual_scale=self.residual_scale)

    def attention(self, index: int) -> SelfAttention:
        bias = self.attention_bias
        matrices = self.attention_matrices(index, qkv_bias=bias, output_bias=bias)
        return replace(super().attention(index), matrices=matrices, scale=self.attention_scale)

    def feed_forward(self, index: int) -> GatedFeedForward:
        sizes = self.embedding_length, self.feed_forward_length
        return GatedFeedForward.of(*sizes, bias=self.feed_forward_bias)

    def head(self) -> LanguageHead:
        return replace(super().head(), input_scale=1 / self.logit_divisor)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        return super().from_gguf(keys, tensors) | {
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "feed_forward_bias": "blk.0.ffn_up.bias" in tensors,
        }
