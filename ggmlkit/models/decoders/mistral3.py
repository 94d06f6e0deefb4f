"""Mistral Small 3.1 and Ministral 3: Mistral with a vision tower, and queries that grow."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Decoder, Keys, Part, SelfAttention, Values, setting
from ...nn.attention import Temperature
from ...nn.rope_keys import ORIGINAL
from .llama import Llama

BETA = "llama_4_scaling_beta"
PERIOD = "rope.scaling.original_context_length"


class Mistral3(Llama):
    name = "mistral3"
    hf = Decoder.hf.extend(
        model_types=("ministral3", "mistral3"),
        class_name="Ministral3ForCausalLM",
        takes=lambda config: config.get("model_type", "") != "mistral4",
        harmless=("rope_parameters.max_position_embeddings",),
    )
    parts = (Part("vision", ("vision_tower", "multi_modal_projector")),)

    # Queries are multiplied by 1 + this * log(1 + position // rope_original_context_length).
    attention_temperature: float = setting(
        gguf="attention.temperature_scale", default=0.0, may_be_zero=True
    )

    def scaling_fields(self) -> set[str]:
        fields = super().scaling_fields()
        if self.attention_temperature:
            fields.add("rope_original_context_length")
        return fields

    def attention(self, index: int) -> SelfAttention:
        attention = super().attention(index)
        if not self.attention_temperature:
            return attention
        temperature = Temperature(self.attention_temperature, self.rope_original_context_length)
        return replace(attention, temperature=temperature)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        if keys.get("model_type", "") == "ministral3":
            section = self.hf_rope(keys)
            values["sliding_window"] = keys.maybe("sliding_window", int)
            values["attention_temperature"] = section.need(BETA, float)
            values["rope_original_context_length"] = section.size(ORIGINAL)
        return values

    def rope_to_hf(self) -> Values:
        section = super().rope_to_hf()
        if self.attention_temperature:
            section[BETA] = self.attention_temperature
            section[ORIGINAL] = self.rope_original_context_length
        return section

    def to_hf(self) -> Values:
        keys = {"sliding_window": None} | super().to_hf()
        if self.attention_temperature:
            return keys | {"architectures": [self.hf.class_name], "model_type": "ministral3"}
        return {"architectures": ["MistralForCausalLM"], "model_type": "mistral"} | keys

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        values = super().from_gguf(keys, tensors)
        if self.attention_temperature:
            values["rope_original_context_length"] = keys.get(PERIOD, self.context_length)
        return values

    def to_gguf(self) -> Values:
        values = super().to_gguf()
        if self.attention_temperature:
            values[PERIOD] = self.rope_original_context_length
        return values
