"""Qwen 2 and 2.5: LLaMA with biases on the queries, keys and values."""

from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import Tensor
from ...nn import Decoder, Keys, SelfAttention, Values, setting


class Qwen(Decoder):
    """What the generations share. If they use a window at all, it begins at some layer."""

    hf = Decoder.hf.extend(
        defaults={"max_position_embeddings": 32768, "sliding_window": 4096},
        harmless=("dual_chunk_attention_config",),  # which only vLLM applies, and only if asked
    )
    rope_halves = True

    def has_window(self, index: int, max_window_layers: int) -> bool:
        return index >= max_window_layers

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        limit = keys.get("max_window_layers", 28)
        usual = [self.has_window(index, limit) for index in range(self.layer_count)]
        if not keys.get("use_sliding_window", False):
            values["sliding_window"] = None
        return values | self.layer_types_from_hf(keys, usual)

    def to_hf(self) -> Values:
        uses_window = {"use_sliding_window": self.sliding_window is not None}
        return super().to_hf() | self.layer_types_to_hf() | uses_window


class Qwen2(Qwen):
    name = "qwen2"
    hf = Qwen.hf.extend(model_types=("qwen2",), class_name="Qwen2ForCausalLM")

    head_size: int = setting(gguf=False)  # llama.cpp takes only the usual one

    def attention(self, index: int) -> SelfAttention:
        matrices = self.attention_matrices(index, qkv_bias=True)
        return replace(super().attention(index), matrices=matrices)
