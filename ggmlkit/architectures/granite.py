"""Granite: LLaMA with constant factors on the embedding, the scores, each residual branch and the logits."""

from dataclasses import replace

from ..graph.ops import Attention, Mix, Node
from ..registry import Tensor
from .base import Decoder, Keys, Layer, Names, Values, Weight, Weights, setting


class Granite(Decoder):
    names = Names("granite", hf=("granite",), hf_class="GraniteForCausalLM")
    rope_scalings = ("linear", "llama3", "yarn")
    hf_defaults = Decoder.hf_defaults | {"attention_multiplier": 1.0}
    gguf_fixed = {"rope.scaling.finetuned": (True,)}  # llama.cpp takes false for "no rope"

    sliding_window: int | None = setting(gguf=False, hf=None)
    embedding_scale: float = setting(gguf=True, hf="embedding_multiplier", default=1.0)
    attention_scale: float = setting(
        gguf="attention.scale", hf="attention_multiplier", default=lambda config: config.head_size**-0.5
    )
    residual_scale: float = setting(gguf=True, hf="residual_multiplier", default=1.0)
    logit_divisor: float = setting(gguf="logit_scale", hf="logits_scaling", default=1.0)
    attention_bias: bool = setting(hf="attention_bias", default=False)
    feed_forward_bias: bool = setting(hf="mlp_bias", default=False)

    def attention_weights(self, **biases: bool) -> list[Weight]:
        return super().attention_weights(qkv_bias=self.attention_bias, output_bias=self.attention_bias)

    def feed_forward_weights(self, **biases: bool) -> list[Weight]:
        return super().feed_forward_weights(bias=self.feed_forward_bias)

    def embed(self, w: Weights) -> Node:
        return super().embed(w) * self.embedding_scale

    def block(self, x: Node, w: Layer) -> Node:
        x = Mix(x, self.attention(self.norm(x, w, "attn_norm"), w), y_share=self.residual_scale)
        return Mix(x, self.feed_forward(self.norm(x, w, "ffn_norm"), w), y_share=self.residual_scale)

    def attend(self, q: Node, k: Node, v: Node, w: Layer) -> Attention:
        return replace(super().attend(q, k, v, w), scale=self.attention_scale)

    def logits(self, x: Node, w: Weights) -> Node:
        return super().logits(x * (1 / self.logit_divisor), w)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        biases = {"attention_bias": "blk.0.attn_q.bias" in tensors, "feed_forward_bias": "blk.0.ffn_up.bias" in tensors}
        return super().from_gguf(keys, tensors) | biases
