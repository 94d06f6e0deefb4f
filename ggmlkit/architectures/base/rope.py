"""Rotary positions, and the ways in which they are stretched over a longer context."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ...graph.ops import Angles
from ...quant import Array
from .settings import SettingError, setting
from .transformer import Transformer
from .weights import Weights

BETA_FAST, BETA_SLOW = 32.0, 1.0
# The fields that each kind of scaling uses, after `rope_`.
_FIELDS = {
    "linear": ("factor",),
    "llama3": ("factor", "original_context_length", "low_frequency_factor", "high_frequency_factor"),
    "yarn": ("factor", "original_context_length", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("original_context_length", "attention_factor", "short_factors", "long_factors"),
}
SCALING_FIELDS = frozenset(f"rope_{field}" for fields in _FIELDS.values() for field in fields)


def frequencies(base: float, size: int) -> Array:
    """The angle for each position, of each pair of `size` values."""
    return np.array([math.pow(base, -pair / size) for pair in range(0, size, 2)])


def yarn_amplitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0


def longrope_amplitude(factor: float, training_length: int) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(max(2, training_length))) if factor > 1 else 1.0


class Rotary(Transformer):
    rope_scalings: ClassVar[tuple[str, ...]] = ("linear", "yarn")

    rope_base: float = setting(gguf="rope.freq_base", default=10000.0, noted=True)
    rope_scaling: str | None = setting(default=None)
    rope_factor: float = setting(default=1.0)
    rope_low_frequency_factor: float = setting(default=1.0)
    rope_high_frequency_factor: float = setting(default=4.0)
    rope_original_context_length: int = setting(default=8192)
    # None stands for YaRN's own formula and constants.
    rope_attention_factor: float | None = setting(default=None)
    rope_beta_fast: float | None = setting(default=None)
    rope_beta_slow: float | None = setting(default=None)
    rope_truncate: bool | None = setting(default=None)
    rope_short_factors: tuple[float, ...] | None = setting(default=None)
    rope_long_factors: tuple[float, ...] | None = setting(default=None)

    @property
    def rotated_size(self) -> int:
        """How many of each head's values are turned."""
        return self.head_size

    def scaling_fields(self) -> set[str]:
        return {f"rope_{field}" for field in _FIELDS.get(self.rope_scaling or "", ())}

    def check(self) -> None:
        super().check()
        for idle in SCALING_FIELDS - self.scaling_fields():  # one spelling for each meaning
            setattr(self, idle, self.settings[idle].default)
        if self.rotated_size % 2 or self.rotated_size > self.head_size:
            raise SettingError(f"rope cannot turn {self.rotated_size} values of a head of {self.head_size} in pairs")
        if self.rope_scaling not in (None, *self.rope_scalings):
            kinds = ", ".join(self.rope_scalings)
            raise SettingError(f"rope_scaling cannot be {self.rope_scaling!r:.40}, only {kinds} or none")
        if self.rope_scaling == "yarn" and self.rope_base <= 1:
            raise SettingError("YaRN needs a rope base above 1")
        counts = {len(factors or ()) for factors in (self.rope_short_factors, self.rope_long_factors)}
        if self.rope_scaling == "longrope" and counts != {self.rotated_size // 2}:
            raise SettingError(f"LongRoPE needs {self.rotated_size // 2} short factors, and as many long ones")

    def rope_divisors(self) -> Array:
        """What scaling divides each frequency by. Llama 3 and YaRN slow only the slow ones, with a ramp between."""
        if self.rope_scaling == "longrope":
            return np.array(self.rope_short_factors)
        if self.rope_scaling in ("llama3", "yarn"):
            kept = np.clip(self._llama3_ramp() if self.rope_scaling == "llama3" else self._yarn_ramp(), 0, 1)
            divisors: Array = 1 / (kept + (1 - kept) / self.rope_factor)
            return divisors
        return np.full(self.rotated_size // 2, self.rope_factor if self.rope_scaling else 1.0)

    def _llama3_ramp(self) -> Array:
        """It rises with the turns that a pair makes over the original context."""
        turns = self.rope_original_context_length * frequencies(self.rope_base, self.rotated_size) / math.tau
        low, high = self.rope_low_frequency_factor, self.rope_high_frequency_factor
        ramp: Array = (turns - low) / (high - low) if high > low else 1.0 * (turns >= low)
        return ramp

    def _yarn_ramp(self) -> Array:
        """It falls from the pair that makes beta_fast turns over the original context to the one with beta_slow."""

        def pair_with(turns: float) -> float:
            return (
                self.rotated_size / 2 * math.log(self.rope_original_context_length / turns / math.tau, self.rope_base)
            )

        first, last = pair_with(self.rope_beta_fast or BETA_FAST), pair_with(self.rope_beta_slow or BETA_SLOW)
        if self.rope_truncate is not False:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.rotated_size - 1)
        return 1 - (np.arange(self.rotated_size // 2) - first) / (last - first or 0.001)

    def rope_amplitude(self) -> float:
        usual = {"yarn": yarn_amplitude(self.rope_factor), "longrope": 1.0}.get(self.rope_scaling or "")
        return (self.rope_attention_factor or usual) if usual else 1.0

    def angles(self, w: Weights) -> Angles:
        plain = frequencies(self.rope_base, self.rotated_size)
        with np.errstate(all="ignore"):
            scaled = plain / self.rope_divisors() / (w.values("rope_freqs") if "rope_freqs" in w else 1)
        long = plain / np.array(self.rope_long_factors) if self.rope_scaling == "longrope" else None
        return Angles(scaled, self.rope_amplitude(), False, self.rope_original_context_length, long)

    def layer_angles(self, w: Weights) -> Sequence[Angles | None]:
        return [self.angles(w)] * self.layer_count
