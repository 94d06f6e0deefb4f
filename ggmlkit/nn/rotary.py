"""The settings of a family that has rope."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.names import ROPE_DIVISORS
from ..graph.ops import Angles
from ..quant import Array
from . import rope, rope_keys
from .architecture import Values
from .keys import Keys
from .rope import Rope
from .rope_keys import RopeKeys
from .rules import Gap
from .settings import SettingError, setting
from .transformer import Transformer
from .weights import Weight, Weights

# The fields that each kind of scaling uses, after `rope_`.
_FIELDS = {
    "linear": ("factor",),
    "llama3": (
        "factor",
        "original_context_length",
        "low_frequency_factor",
        "high_frequency_factor",
    ),
    "yarn": (
        "factor",
        "original_context_length",
        "attention_factor",
        "beta_fast",
        "beta_slow",
        "truncate",
    ),
    "longrope": ("original_context_length", "attention_factor", "short_factors", "long_factors"),
}
SCALING_FIELDS = frozenset(f"rope_{field}" for fields in _FIELDS.values() for field in fields)


class Rotary(Transformer):
    """A family that turns only a part of each head adds the setting `rotary_size`."""

    has_rope: ClassVar[bool] = True  # without it, the rope's keys are neither read nor written
    rope_scalings: ClassVar[tuple[str, ...]] = ("linear", "yarn")
    rope_halves: ClassVar[bool] = False  # in our arrangement, it pairs the halves of a head
    hf_rope_keys: ClassVar[RopeKeys] = RopeKeys()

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
        size: int = getattr(self, "rotary_size", self.head_size)
        return size

    def scaling_fields(self) -> set[str]:
        return {f"rope_{field}" for field in _FIELDS.get(self.rope_scaling or "", ())}

    def check(self) -> None:
        super().check()
        for idle in SCALING_FIELDS - self.scaling_fields():  # one spelling for each meaning
            setattr(self, idle, self.settings[idle].default)
        rope.require_pairs(self.rotated_size, self.head_size)
        if self.rope_scaling not in (None, *self.rope_scalings):
            kinds = ", ".join(self.rope_scalings)
            raise SettingError(
                f"rope_scaling cannot be {self.rope_scaling!r:.40}, only {kinds} or none"
            )
        if self.rope_scaling == "yarn" and self.rope_base <= 1:
            raise SettingError("YaRN needs a rope base above 1")
        pairs = self.rotated_size // 2
        counts = {len(self.rope_short_factors or ()), len(self.rope_long_factors or ())}
        if self.rope_scaling == "longrope" and counts != {pairs}:
            raise SettingError(f"LongRoPE needs {pairs} short factors, and as many long ones")

    def weights(self) -> list[Weight]:
        """The divisors are GGUF's form of Llama 3's scaling."""
        rows = super().weights()
        if "llama3" in self.rope_scalings:
            rows.append(Weight("rope_freqs", (self.rotated_size // 2,), optional=True))
        return rows

    # The forward pass.

    def rope(self, index: int) -> Rope | None:
        return Rope(self.angles, self.rope_halves) if self.has_rope else None

    def rope_divisors(self) -> Array:
        """What scaling divides each frequency by. Llama 3 and YaRN slow only the slow ones."""
        unscaled = self.rope_base, self.rotated_size, self.rope_original_context_length
        if self.rope_scaling == "longrope":
            return np.array(self.rope_short_factors)
        if self.rope_scaling == "llama3":
            bounds = self.rope_low_frequency_factor, self.rope_high_frequency_factor
            return rope.ramp_divisors(rope.llama3_ramp(*unscaled, *bounds), self.rope_factor)
        if self.rope_scaling == "yarn":
            betas = self.rope_beta_fast or rope.BETA_FAST, self.rope_beta_slow or rope.BETA_SLOW
            ramp = rope.yarn_ramp(*unscaled, betas, truncate=self.rope_truncate is not False)
            return rope.ramp_divisors(ramp, self.rope_factor)
        return np.full(self.rotated_size // 2, self.rope_factor)

    def rope_amplitude(self) -> float:
        if self.rope_attention_factor:
            return self.rope_attention_factor
        return rope.yarn_amplitude(self.rope_factor) if self.rope_scaling == "yarn" else 1.0

    def angles(self, w: Weights) -> Angles:
        plain = rope.frequencies(self.rope_base, self.rotated_size)
        with np.errstate(all="ignore"):
            scaled = plain / self.rope_divisors()
            if "rope_freqs" in w:
                scaled /= w.values("rope_freqs")
        long = plain / np.array(self.rope_long_factors) if self.rope_long_factors else None
        return Angles(scaled, self.rope_amplitude(), False, self.rope_original_context_length, long)

    # What is not stored key for key.

    def hf_rope(self, keys: Keys) -> Keys:
        """The section of config.json that has the rope's keys."""
        return rope_keys.usual_section(keys)

    def rope_from_hf(self, section: Keys, keys: Keys) -> Values:
        return rope_keys.from_hf(self, section, keys)

    def rope_to_hf(self) -> Values:
        return rope_keys.to_hf(self)

    def from_hf(self, keys: Keys, tensors: Mapping[str, Tensor]) -> Values:
        values = super().from_hf(keys, tensors)
        return values | self.rope_from_hf(self.hf_rope(keys), keys) if self.has_rope else values

    def to_hf(self) -> Values:
        """Rope settings go where transformers 4 looks, and where 5 does."""
        if not self.has_rope:
            return super().to_hf()
        section = self.rope_to_hf()
        return super().to_hf() | {
            self.hf_rope_keys.base: self.rope_base,
            "rope_scaling": section if self.rope_scaling else None,
            "rope_parameters": section,
        }

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        values = super().from_gguf(keys, tensors)
        return values | rope_keys.from_gguf(self, keys, tensors) if self.has_rope else values

    def to_gguf(self) -> Values:
        return super().to_gguf() | (rope_keys.to_gguf(self) if self.has_rope else {})

    def gguf_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.rope_scaling == "longrope":
            stored = rope_keys.LONGROPE_TENSORS.items()
            return {name: Tensor.of(getattr(self, field), name) for field, name in stored}
        if self.rope_scaling == "llama3":
            earlier = tensors[ROPE_DIVISORS].numpy() if ROPE_DIVISORS in tensors else 1
            return {ROPE_DIVISORS: Tensor.of(self.rope_divisors() * earlier, ROPE_DIVISORS)}
        return {}

    def runtime_gaps(self, to: str) -> Iterator[Gap]:
        if to != "gguf":
            return
        if self.rope_scaling == "longrope" and self.rope_long_factors != self.rope_short_factors:
            cause = "llama.cpp chooses LongRoPE's factors by its context, and not by the text"
            yield Gap(cause, within=self.rope_original_context_length)
        if self.rope_scaling != "yarn":
            return
        rounded = self.changed(rope_truncate=None)
        usual = rounded.changed(rope_beta_fast=None, rope_beta_slow=None)
        if not np.allclose(rounded.rope_divisors(), usual.rope_divisors()):
            yield Gap(
                "llama.cpp takes 32 and 1 for YaRN's beta_fast and beta_slow, whatever a file says"
            )
        elif not np.allclose(self.rope_divisors(), usual.rope_divisors()):
            cause = (
                "llama.cpp rounds the ends of YaRN's ramp (truncate), which moves the logits a "
                "little"
            )
            yield Gap(cause, is_minor=True)
