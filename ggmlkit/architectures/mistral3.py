"""Mistral Small 3.1 and Ministral 3: Mistral beside a vision model, and with queries that grow with the position."""

from collections.abc import Sequence

from ..graph.ops import Node, Temperature
from ..registry import Tensor
from .base import Keys, Layer, Names, Values, setting
from .base.rope_keys import ORIGINAL
from .llama import Llama

BETA = "llama_4_scaling_beta"


class Mistral3(Llama):
    names = Names("mistral3", hf=("ministral3", "mistral3"), hf_class="Ministral3ForCausalLM")
    hf_harmless = ("rope_parameters.max_position_embeddings",)

    # Queries are multiplied by 1 + this * log(1 + position // rope_original_context_length).
    attention_temperature: float = setting(gguf="attention.temperature_scale", default=0.0, may_be_zero=True)

    def scaling_fields(self) -> set[str]:
        return super().scaling_fields() | ({"rope_original_context_length"} if self.attention_temperature else set())

    def rotate(self, q: Node, k: Node, w: Layer) -> Sequence[Node]:
        q, k = super().rotate(q, k, w)
        if self.attention_temperature:
            q = Temperature(q, self.attention_temperature, self.rope_original_context_length)
        return q, k

    def from_hf(self, keys: Keys) -> Values:
        values = super().from_hf(keys)
        if keys.get("model_type", "") == "ministral3":
            values["sliding_window"] = keys.maybe("sliding_window", int)
        return values

    def rope_from_hf(self, rope: Keys, keys: Keys) -> Values:
        values = super().rope_from_hf(rope, keys)
        if keys.get("model_type", "") == "ministral3":
            values |= {
                "attention_temperature": rope.need(BETA, float),
                "rope_original_context_length": rope.size(ORIGINAL),
            }
        return values

    def rope_to_hf(self) -> Values:
        temperature = {BETA: self.attention_temperature, ORIGINAL: self.rope_original_context_length}
        return super().rope_to_hf() | (temperature if self.attention_temperature else {})

    def to_hf(self) -> Values:
        keys = {"sliding_window": None} | super().to_hf()
        if self.attention_temperature:
            return keys | {"architectures": [self.names.hf_class], "model_type": self.names.hf[0]}
        return {"architectures": ["MistralForCausalLM"], "model_type": "mistral"} | keys

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        period = {"rope_original_context_length": keys.get("rope.scaling.original_context_length", self.context_length)}
        return super().from_gguf(keys, tensors) | (period if self.attention_temperature else {})

    def to_gguf(self) -> Values:
        period = {"rope.scaling.original_context_length": self.rope_original_context_length}
        return super().to_gguf() | (period if self.attention_temperature else {})
