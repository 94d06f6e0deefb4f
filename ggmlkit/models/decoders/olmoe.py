"""OLMoE: experts whose shares do not add up to 1, and norms across all heads."""

from collections.abc import Iterator
from dataclasses import replace

from ...nn import Gap, SelfAttention, setting
from ...nn.attention import norms_across_heads
from ...nn.mixture import PureMixture


class Olmoe(PureMixture):
    name = "olmoe"
    hf = PureMixture.hf.extend(
        model_types=("olmoe",),
        class_name="OlmoeForCausalLM",
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        aliases={"num_local_experts": "num_experts"},
    )
    gguf = PureMixture.gguf.extend(output="always")
    rope_halves = True
    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one
    sliding_window: int | None = setting(gguf=False, hf=None)
    expert_weights_norm: bool = setting(hf="norm_topk_prob", default=False)

    def attention(self, index: int) -> SelfAttention:
        norms = norms_across_heads(self.heads(index), self.norm_eps)
        return replace(super().attention(index), norms=norms)

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        yield from super().runtime_gaps(to)
        if to == "gguf" and self.kv_head_count != self.head_count:
            yield Gap("llama.cpp takes each head to have keys of its own", effect="not load it")
