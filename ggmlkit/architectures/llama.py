"""LLaMA 1 to 3, TinyLlama and SmolLM; and Mistral and Ministral, which add a sliding window."""

from typing import ClassVar

from ..formats import hf, quantised
from ..registry import Checkpoint
from .base import Decoder, Keys, Names, Values, setting

MISTRAL_WINDOW = 4096  # where the key is absent; null turns it off


class Llama(Decoder):
    names = Names("llama", hf=("llama", "mistral", "ministral"), hf_class="LlamaForCausalLM")
    rope_scalings = ("linear", "llama3", "yarn")
    hf_harmless: ClassVar[tuple[str, ...]] = ("is_llama_config", "*_bias", "sliding_window", "layer_types")

    sliding_window: int | None = setting(hf=None)

    def from_hf(self, keys: Keys) -> Values:
        values = super().from_hf(keys)
        if keys.get("model_type", "llama") != "llama":
            window = keys.maybe("sliding_window", int) if "sliding_window" in keys.values else MISTRAL_WINDOW
            values |= {"sliding_window": window} | self.layer_types_from_hf(keys, self.periodic(0))
        return values

    def to_hf(self) -> Values:
        if not self.sliding_window:
            return super().to_hf()
        family = "Ministral" if self.sliding_layers else "Mistral"
        names = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
        layers = self.layer_types_to_hf() if self.sliding_layers else {}
        return super().to_hf() | names | {"sliding_window": self.sliding_window} | layers

    @classmethod
    def loads_canonical(cls, listed: Checkpoint, translated: Checkpoint | None = None) -> bool:
        if listed.format != "hf":
            return cls is Llama
        is_new = listed.metadata[hf.CONFIG].get("model_type") not in (None, "llama", "mistral")
        is_new = is_new or (translated is not None and not listed.metadata[hf.CONFIG].keys().isdisjoint(quantised.KEYS))
        return not (is_new or (translated and translated.config.get("rope_scaling") == "yarn"))
