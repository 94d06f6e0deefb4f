"""Rope settings in config.json and in GGUF, neither of which holds them key for key."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from ...formats.writing.target import Request
from ...registry import Tensor, assumed
from ...registry.names import ROPE_DIVISORS
from .architecture import Tensors, Values
from .keys import Keys
from .rope import BETA_FAST, BETA_SLOW, Rotary, longrope_amplitude, yarn_amplitude

ORIGINAL = "original_max_position_embeddings"
# For each kind of scaling, the fields that config.json holds as they are.
_HF_KEYS = {
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_low_frequency_factor": "low_freq_factor",
        "rope_high_frequency_factor": "high_freq_factor",
    },
    "longrope": {"rope_short_factors": "short_factor", "rope_long_factors": "long_factor"},
}
_YARN_USUAL = {"beta_fast": BETA_FAST, "beta_slow": BETA_SLOW, "truncate": True}
_LONGROPE_TENSORS = {"rope_long_factors": "rope_factors_long.weight", "rope_short_factors": "rope_factors_short.weight"}


def as_float32(number: float) -> float:
    """So that a number is the same from every format."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


def share_of(part: int, whole: int) -> float:
    """transformers multiplies the head's size by it, and rounds down."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, 1)


def rope_section(keys: Keys, name: str, *sections: Mapping[str, Any]) -> Keys:
    """One section from transformers 5's and 4's spellings of it. The later wins."""
    merged: Values = {}
    for section in sections:
        merged |= {"rope_type": section["type"]} if "type" in section else {}
        merged |= {key: value for key, value in section.items() if key != "type"}
    return keys.part(name, merged)


def yarn_fields(keys: Keys, prefix: str, factor: float, amplitude: float) -> Values:
    """Whatever is YaRN's usual value becomes None."""
    values: Values = {"rope_factor": factor}
    for key, usual in _YARN_USUAL.items():
        stated = keys.get(prefix + key, usual)
        values[f"rope_{key}"] = None if stated == usual else stated
    is_usual = math.isclose(amplitude, yarn_amplitude(factor), rel_tol=1e-6)
    return values | {"rope_attention_factor": None if is_usual else float(f"{amplitude:.7g}")}


class RotaryWithKeys(Rotary):
    hf_rope_base: ClassVar[str] = "rope_theta"  # transformers 4's key
    hf_rope_aliases: ClassVar[Mapping[str, str]] = {}

    def hf_rope(self, keys: Keys) -> Keys:
        return rope_section(keys, "rope_parameters", keys.get("rope_parameters", {}), keys.get("rope_scaling", {}))

    def from_hf(self, keys: Keys) -> Values:
        return super().from_hf(keys) | self.rope_from_hf(self.hf_rope(keys), keys)

    def rope_from_hf(self, rope: Keys, keys: Keys) -> Values:
        values: Values = {"rope_base": rope.get("rope_theta", keys.get(self.hf_rope_base, self.rope_base))}
        if "rope_theta" not in rope and keys.stated.get(self.hf_rope_base) is None:
            keys.notes.append(assumed("rope_base", values["rope_base"], f"config.json has no {self.hf_rope_base}"))
        if "rotary_size" not in self.settings:
            for holder in (rope, keys):
                if holder.get("partial_rotary_factor", 1.0) != 1:
                    keys.unsupported.append("it rotates only a part of each head (partial_rotary_factor)")
        original = keys.get(ORIGINAL, rope.get(ORIGINAL, self.context_length))
        kind = rope.get("rope_type", "default")
        kind = self.hf_rope_aliases.get(kind, kind)
        if kind not in self.rope_scalings:
            if kind != "default":
                keys.unsupported.append(
                    f"its rope scaling is of the kind {kind}, which ggmlkit does not compute for it"
                )
            return values
        values |= {name: self.settings[name].read(rope, key) for name, key in _HF_KEYS.get(kind, {}).items()}
        values |= {"rope_scaling": kind} | ({} if kind == "linear" else {"rope_original_context_length": original})
        factor = rope.get("factor", self.context_length / max(1, original))
        if kind == "yarn":
            above, below = rope.get("mscale", 0.0), rope.get("mscale_all_dim", 0.0)
            ratio = yarn_amplitude(factor, above) / yarn_amplitude(factor, abs(below))
            usual = ratio if above and below else yarn_amplitude(factor)
            values |= yarn_fields(rope, "", factor, rope.get("attention_factor", usual))
        if kind == "longrope":
            amplitude = rope.get("attention_factor", longrope_amplitude(factor, original))
            values |= {name: tuple(map(as_float32, values[name])) for name in _LONGROPE_TENSORS}
            values["rope_attention_factor"] = as_float32(amplitude)
        return values

    def rope_to_hf(self) -> Values:
        kind = self.rope_scaling or "default"
        rope = {"rope_type": kind} | {key: getattr(self, name) for name, key in _HF_KEYS.get(kind, {}).items()}
        if kind == "yarn":
            rope |= {"factor": self.rope_factor, "attention_factor": self.rope_attention_factor}
            rope |= {key: getattr(self, f"rope_{key}") for key in _YARN_USUAL}
        if kind == "longrope":
            rope |= {"attention_factor": self.rope_amplitude()}
            rope |= {"factor": max(1.0, self.context_length / self.rope_original_context_length)}
        if kind not in ("default", "linear"):
            rope[ORIGINAL] = self.rope_original_context_length
        return {key: value for key, value in rope.items() if value is not None} | {"rope_theta": self.rope_base}

    def to_hf(self) -> Values:
        """Rope settings go where transformers 4 looks, and where 5 does."""
        rope = self.rope_to_hf()
        return super().to_hf() | {
            self.hf_rope_base: self.rope_base,
            "rope_scaling": rope if self.rope_scaling else None,
            "rope_parameters": rope,
        }

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        values = super().from_gguf(keys, tensors)
        if "rotary_size" not in self.settings and keys.get("rope.dimension_count", self.head_size) != self.head_size:
            keys.unsupported.append("it rotates only a part of each head (rope.dimension_count)")
        kind = keys.get("rope.scaling.type", "linear")
        factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0.0)) or 1.0
        original = {
            "rope_original_context_length": keys.get("rope.scaling.original_context_length", self.context_length)
        }
        amplitude = keys.get("rope.scaling.attn_factor", 1.0)
        if "longrope" in self.rope_scalings and tensors.keys() >= {*_LONGROPE_TENSORS.values()} and factor == 1:
            for name, stored in _LONGROPE_TENSORS.items():
                values[name] = tuple(map(as_float32, tensors.pop(stored).numpy().ravel()))
            return values | original | {"rope_scaling": "longrope", "rope_attention_factor": amplitude}
        if kind == "yarn" and kind in self.rope_scalings:
            damping = yarn_amplitude(factor, abs(keys.get("rope.scaling.yarn_log_multiplier", 0.0)))
            amplitude *= keys.get("rope.scaling.yarn_attn_factor", yarn_amplitude(factor) / damping)
            return (
                values | original | {"rope_scaling": kind} | yarn_fields(keys, "rope.scaling.yarn_", factor, amplitude)
            )
        keys.expect("rope.scaling.attn_factor", 1.0)
        if kind not in ("none", "linear"):
            keys.unsupported.append(f"its rope scaling is of the kind {kind}, which ggmlkit does not compute for it")
        return values | ({"rope_scaling": kind, "rope_factor": factor} if kind == "linear" and factor != 1 else {})

    def to_gguf(self) -> Values:
        scaling: Values = {}
        if self.rope_scaling in ("linear", "yarn"):
            scaling = {"type": self.rope_scaling, "factor": self.rope_factor}
        if self.rope_scaling in ("yarn", "longrope"):
            scaling["original_context_length"] = self.rope_original_context_length
            # llama.cpp applies YaRN's usual amplitude by itself, and multiplies that by this key.
            usual = yarn_amplitude(self.rope_factor) if self.rope_scaling == "yarn" else 1.0
            scaling["attn_factor"] = self.rope_attention_factor and self.rope_attention_factor / usual
        if self.rope_scaling == "yarn":
            scaling |= {f"yarn_{key}": getattr(self, f"rope_{key}") for key in _YARN_USUAL}
        stored = {f"rope.scaling.{key}": value for key, value in scaling.items()}
        return super().to_gguf() | {"rope.dimension_count": self.rotated_size} | stored

    def gguf_tensors(self, tensors: Tensors) -> dict[str, Tensor]:
        if self.rope_scaling == "longrope":
            return {stored: Tensor.of(getattr(self, name), stored) for name, stored in _LONGROPE_TENSORS.items()}
        if self.rope_scaling == "llama3":
            earlier = tensors[ROPE_DIVISORS].numpy() if ROPE_DIVISORS in tensors else 1
            return {ROPE_DIVISORS: Tensor.of(self.rope_divisors() * earlier, ROPE_DIVISORS)}
        return {}

    def without_gguf_tensors(self, tensors: Tensors, request: Request) -> Self:
        """GGUF's table of divisors is turned back into the Llama 3 settings that give it."""
        divisors = tensors[ROPE_DIVISORS].numpy() if ROPE_DIVISORS in tensors else np.ones(1)
        if np.all(divisors == 1):
            return self
        if not self.rope_scaling and np.all((divisors >= 1) & (divisors < 1e6)):
            for candidate in self._llama3_candidates(float(f"{divisors.max():.6g}")):
                if np.allclose(candidate.rope_divisors(), divisors, rtol=1e-5, atol=0):
                    return candidate
        request.cannot_store(f"the rope scaling in {ROPE_DIVISORS}, which follows no known formula", "Choose gguf")
        return self

    def _llama3_candidates(self, largest_divisor: float) -> Iterator[Self]:
        for high in (4.0, 2.0, 8.0, 32.0):
            for context in (8192, self.context_length, *(1 << power for power in range(4, 21))):
                for factor in dict.fromkeys([largest_divisor, 8.0, 32.0]):
                    yield self.changed(
                        rope_scaling="llama3",
                        rope_factor=factor,
                        rope_high_frequency_factor=high,
                        rope_original_context_length=context,
                    )

    def caveats(self, to: str) -> Iterator[str]:
        yield from super().caveats(to)
        unusual = [key for key in _YARN_USUAL if getattr(self, f"rope_{key}") is not None]
        if to == "gguf" and self.rope_scaling == "yarn" and unusual:
            yield f"YaRN's {' and '.join(unusual)} is stored, but llama.cpp may use its own. See its --yarn flags."
        if to == "gguf" and self.rope_scaling == "longrope":
            yield (
                "llama.cpp chooses LongRoPE's factors by the context that it is started with, not by the text: "
                f"give it -c {self.rope_original_context_length} or less for short texts."
            )

    # For the families that turn only a part of each head, and have the field rotary_size.

    def rotary_size_from_hf(self, rope: Keys, keys: Keys, key: str) -> Values:
        share = rope.get("partial_rotary_factor", keys.get(key, 1.0))
        if not 0 < share <= 1:
            raise keys.wrong(key, "a share between 0 and 1")
        return {"rotary_size": int(self.head_size * share)}

    def rotary_share(self) -> float:
        return share_of(self.rotated_size, self.head_size)
