"""Qwen 3: LLaMA with an RMS norm on each head's queries and keys."""

from dataclasses import replace

from ...nn import SelfAttention, head_norms
from .qwen2 import Qwen


class Qwen3(Qwen):
    name = "qwen3"
    hf = Qwen.hf.extend(
        model_types=("qwen3",),
        class_name="Qwen3ForCausalLM",
        defaults={"head_dim": 128},
        harmless=("use_qk_norm",),
    )

    def attention(self, index: int) -> SelfAttention:
        return replace(super().attention(index), norms=head_norms(self.head_size, self.norm_eps))
