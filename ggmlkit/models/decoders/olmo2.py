"""OLMo 2, and OLMo 3, which adds windows. Norms follow each half of a block."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Keys, SelfAttention, Values, rope_keys, setting
from ...nn.attention import norms_across_heads
from ...nn.decoder import PostNormed
from ...nn.two_ropes import TwoRopes


def _is_third(keys: Keys) -> bool:
    return keys.get("model_type", "") == "olmo3"


class Olmo2(TwoRopes, PostNormed):
    name = "olmo2"
    hf = PostNormed.hf.extend(
        model_types=("olmo2", "olmo3"),
        class_name="Olmo2ForCausalLM",
        defaults={"rms_norm_eps": 1e-5, "sliding_window": 4096},
        variants={"olmo3": {"rope_theta": 5e5}},
    )
    gguf = PostNormed.gguf.extend(output="always")
    rope_halves = True
    window_period = 4
    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one
    sliding_rope_base: float = setting(default=lambda config: config.rope_base)

    def check(self) -> None:
        super().check()
        if not self.sliding_window:  # one spelling for each meaning
            self.sliding_rope_base = self.rope_base

    def attention(self, index: int) -> SelfAttention:
        norms = norms_across_heads(self.heads(index), self.norm_eps)
        return replace(super().attention(index), norms=norms)

    def hf_rope(self, keys: Keys) -> Keys:
        return super().hf_rope(keys) if _is_third(keys) else rope_keys.usual_section(keys)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        if not _is_third(keys):
            return super().from_hf(keys, tensors) | {"sliding_window": None}
        values = super().from_hf(keys, tensors)
        values |= self.sliding_base_from_hf(keys, values["rope_base"])
        return values | self.layer_types_from_hf(keys, self.periodic(self.window_period))

    def to_hf(self) -> Values:
        if not self.sliding_window:
            return super().to_hf()
        naming = {"architectures": ["Olmo3ForCausalLM"], "model_type": "olmo3"}
        return super().to_hf() | naming | self.layer_types_to_hf() | self.ropes_to_hf()
