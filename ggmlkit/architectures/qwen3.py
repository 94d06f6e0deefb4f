"""Qwen 3: LLaMA with an RMS norm on each head's queries and keys."""

from ..graph.ops import Node
from .base import Layer, Names, Weight
from .qwen2 import Qwen


class Qwen3(Qwen):
    names = Names("qwen3", hf=("qwen3",), hf_class="Qwen3ForCausalLM")
    hf_defaults = Qwen.hf_defaults | {"head_dim": 128}

    def layer_weights(self, index: int) -> list[Weight]:
        return [
            *super().layer_weights(index),
            Weight("attn_q_norm", (self.head_size,), hf="self_attn.q_norm"),
            Weight("attn_k_norm", (self.head_size,), hf="self_attn.k_norm"),
        ]

    def project(self, x: Node, w: Layer) -> list[Node]:
        q, k, v = super().project(x, w)
        return [self.norm(q, w, "attn_q_norm"), self.norm(k, w, "attn_k_norm"), v]
