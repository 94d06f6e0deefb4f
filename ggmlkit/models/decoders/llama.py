"""LLaMA 1 to 3, TinyLlama and SmolLM; and Mistral and Ministral, which add a sliding window."""

from collections.abc import Mapping

from ...checkpoint import Tensor
from ...nn import Decoder, Keys, Part, Values, setting

MISTRAL_WINDOW = 4096  # where the key is absent; null turns it off


class Llama(Decoder):
    name = "llama"
    hf = Decoder.hf.extend(
        model_types=("llama", "mistral", "ministral", "idefics3", "smolvlm"),
        class_name="LlamaForCausalLM",
        harmless=("is_llama_config", "*_bias", "sliding_window", "layer_types"),
    )
    parts = (Part("vision", ("vision_model", "connector")),)
    rope_scalings = ("linear", "llama3", "yarn")

    sliding_window: int | None = setting(hf=None)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        if keys.get("model_type", "llama") == "llama":
            return values
        values["sliding_window"] = MISTRAL_WINDOW
        if "sliding_window" in keys.values:
            values["sliding_window"] = keys.maybe("sliding_window", int)
        return values | self.layer_types_from_hf(keys, self.periodic(0))

    def to_hf(self) -> Values:
        values = super().to_hf()
        if not self.sliding_window:
            return values
        family = "Ministral" if self.sliding_layers else "Mistral"
        values["architectures"] = [f"{family}ForCausalLM"]
        values["model_type"] = family.lower()
        values["sliding_window"] = self.sliding_window
        return values | self.layer_types_to_hf() if self.sliding_layers else values
