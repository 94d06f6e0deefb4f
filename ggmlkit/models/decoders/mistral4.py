"""Mistral Small 4: DeepSeek's layers with a softmax for routing, and queries that grow."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Experts, Keys, Values, setting
from ...nn.attention import Temperature
from ...nn.latent import Latent
from ...nn.latent_attention import LatentAttention
from ...nn.rope_keys import ORIGINAL, SHARE
from .mistral3 import BETA, Mistral3


class Mistral4(Latent):
    name = "mistral4"
    hf = Latent.hf.extend(
        model_types=("mistral4", "mistral3"),
        class_name="Mistral4ForCausalLM",
        takes=lambda config: config.get("model_type", "") == "mistral4",
        defaults={
            "q_lora_rank": 1024,
            "kv_lora_rank": 256,
            "qk_nope_head_dim": 64,
            "v_head_dim": 128,
        },
        harmless=("rope_parameters.max_position_embeddings",),
    )
    parts = Mistral3.parts
    sigmoid_routing: bool = setting(default=False)
    attention_temperature: float = setting(
        gguf="attention.temperature_scale", default=0.0, may_be_zero=True
    )
    temperature_period: int = setting(gguf="attention.temperature_length", default=8192)

    def experts(self) -> Experts:
        return replace(super().experts(), hf_stacks=True)

    def latent_attention(self) -> LatentAttention:
        temperature = Temperature(self.attention_temperature, self.temperature_period)
        return replace(super().latent_attention(), temperature=temperature)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        section = self.hf_rope(keys)
        return super().from_hf(keys, tensors) | {
            "attention_temperature": section.need(BETA, float),
            "temperature_period": section.size(ORIGINAL),
        }

    def rope_to_hf(self) -> Values:
        own = {BETA: self.attention_temperature, ORIGINAL: self.temperature_period}
        return super().rope_to_hf() | own | {SHARE: self.rotary_size / self.head_size}
