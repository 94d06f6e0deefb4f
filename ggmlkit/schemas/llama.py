"""LLaMA 1 to 3, TinyLlama, SmolLM and Mistral."""

import math
from dataclasses import dataclass

from ..errors import DamagedError
from .base import Shapes, Transformer


@dataclass(frozen=True, kw_only=True)
class Llama(Transformer):
    # Without the first the output is tied to the embedding. The second is GGUF's form of rope scaling.
    optional_tensors = frozenset({"output.weight", "rope_freqs.weight"})

    sliding_window: int | None = None  # keys that a position sees, itself included
    rope_scaling: str | None = None  # "linear" or "llama3"
    rope_factor: float = 1.0
    rope_low_frequency_factor: float = 1.0
    rope_high_frequency_factor: float = 4.0
    rope_original_context_length: int = 8192

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_scaling not in (None, "linear", "llama3"):
            raise DamagedError(f"rope_scaling cannot be {self.rope_scaling!r}. Use linear, llama3 or none.")
        if self.rope_high_frequency_factor <= self.rope_low_frequency_factor:
            raise DamagedError("rope scaling needs its high frequency factor above the low one. Correct the config.")

    def shapes(self) -> Shapes:
        width, hidden = self.embedding_length, self.feed_forward_length
        layer = {
            "attn_norm": (width,),
            **self.attention_shapes(),
            "ffn_norm": (width,),
            "ffn_gate": (hidden, width),
            "ffn_down": (width, hidden),
            "ffn_up": (hidden, width),
        }
        return {
            "token_embd.weight": (self.vocab_size, width),
            **{f"blk.{n}.{name}.weight": shape for n in range(self.layer_count) for name, shape in layer.items()},
            "output_norm.weight": (width,),
            "output.weight": (self.vocab_size, width),
            "rope_freqs.weight": (self.head_size // 2,),
        }

    def rope_divisors(self) -> list[float]:
        """What scaling divides each frequency by. Llama 3 slows only the slow ones, with a ramp between."""
        if self.rope_scaling != "llama3":
            return [self.rope_factor if self.rope_scaling else 1.0] * (self.head_size // 2)
        low, high = self.rope_low_frequency_factor, self.rope_high_frequency_factor
        turns = [self.rope_original_context_length * frequency / math.tau for frequency in self.rope_frequencies()]
        kept = [min(1.0, max(0.0, (count - low) / (high - low))) for count in turns]
        return [1 / (share + (1 - share) / self.rope_factor) for share in kept]
