"""Qwen 2 and 2.5: LLaMA with biases on the queries, keys and values."""

from .base import Decoder, Keys, Names, Values, Weight, setting


class Qwen(Decoder):
    """What the generations share. If they use a window at all, it begins at some layer."""

    rope_halves = True
    hf_defaults = Decoder.hf_defaults | {"max_position_embeddings": 32768, "sliding_window": 4096}

    def has_window(self, index: int, max_window_layers: int) -> bool:
        return index >= max_window_layers

    def from_hf(self, keys: Keys) -> Values:
        limit = keys.get("max_window_layers", 28)
        layers = self.layer_types_from_hf(keys, [self.has_window(index, limit) for index in range(self.layer_count)])
        window = self.sliding_window if keys.get("use_sliding_window", False) else None
        return super().from_hf(keys) | layers | {"sliding_window": window}

    def to_hf(self) -> Values:
        return super().to_hf() | self.layer_types_to_hf() | {"use_sliding_window": self.sliding_window is not None}


class Qwen2(Qwen):
    names = Names("qwen2", hf=("qwen2",), hf_class="Qwen2ForCausalLM")

    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one

    def attention_weights(self, **biases: bool) -> list[Weight]:
        return super().attention_weights(qkv_bias=True)
