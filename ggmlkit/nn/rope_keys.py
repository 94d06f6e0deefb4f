"""Rope settings in config.json and in GGUF, neither of which holds them key for key."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..checkpoint import Tensor, assumed
from .architecture import Values
from .keys import Keys
from .rope import BETA_FAST, BETA_SLOW, longrope_amplitude, yarn_amplitude

if TYPE_CHECKING:
    from .rotary import Rotary

ORIGINAL = "original_max_position_embeddings"
SHARE = "partial_rotary_factor"
YARN_USUAL = {"beta_fast": BETA_FAST, "beta_slow": BETA_SLOW, "truncate": True}
LONGROPE_TENSORS = {
    "rope_long_factors": "rope_factors_long.weight",
    "rope_short_factors": "rope_factors_short.weight",
}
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


class RopeKeys(NamedTuple):
    """A family's own words in config.json."""

    base: str = "rope_theta"  # as transformers 4 has it
    share: str = SHARE  # likewise, of each head that is turned
    kinds: Mapping[str, str] = {}  # other names for kinds of scaling


def as_float32(number: float) -> float:
    """So that a number is the same from every format."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


def share_of(part: int, whole: int) -> float:
    """transformers multiplies the head's size by it, and rounds down."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, 1)


def merged_section(keys: Keys, name: str, *sections: Mapping[str, Any]) -> Keys:
    """One section from transformers 5's and 4's spellings of it. The later wins."""
    merged: Values = {}
    for section in sections:
        if "type" in section:
            merged["rope_type"] = section["type"]
        merged |= {key: value for key, value in section.items() if key != "type"}
    return keys.part(name, merged)


def usual_section(keys: Keys) -> Keys:
    spellings: list[Values] = [keys.get(name, {}) for name in ("rope_parameters", "rope_scaling")]
    return merged_section(keys, "rope_parameters", *spellings)


def yarn_fields(keys: Keys, prefix: str, factor: float, amplitude: float) -> Values:
    """Whatever is YaRN's usual value becomes None."""
    values: Values = {"rope_factor": factor, "rope_attention_factor": None}
    for key, usual in YARN_USUAL.items():
        stated = keys.get(prefix + key, usual)
        values[f"rope_{key}"] = None if stated == usual else stated
    if not math.isclose(amplitude, yarn_amplitude(factor), rel_tol=1e-6):
        values["rope_attention_factor"] = float(f"{amplitude:.7g}")
    return values


def _refuse_kind(keys: Keys, kind: str) -> None:
    keys.unsupported.append(
        f"its rope scaling is of the kind {kind}, which ggmlkit does not compute for it"
    )


# config.json


def base_from_hf(config: "Rotary", section: Keys, keys: Keys) -> Values:
    key = config.hf_rope_keys.base
    base = section.get("rope_theta", keys.get(key, config.rope_base))
    if "rope_theta" not in section and keys.stated.get(key) is None:
        keys.notes.append(assumed("rope_base", base, f"config.json has no {key}"))
    return {"rope_base": base}


def share_from_hf(section: Keys, keys: Keys, key: str = SHARE) -> float:
    share = section.get(SHARE, keys.get(key, 1.0))
    if not 0 <= share <= 1:
        raise (section if SHARE in section else keys).wrong(key, "a share between 0 and 1")
    return share


def _size_from_hf(config: "Rotary", section: Keys, keys: Keys) -> Values:
    if "rotary_size" in config.settings:
        share = share_from_hf(section, keys, config.hf_rope_keys.share)
        return {"rotary_size": int(config.head_size * share)}
    if section.get(SHARE, 1.0) != 1 or keys.get(SHARE, 1.0) != 1:
        keys.unsupported.append(f"it rotates only a part of each head ({SHARE})")
    return {}


def _yarn_amplitude_from_hf(section: Keys, factor: float) -> float:
    above = section.get("mscale", 0.0)
    below = section.get("mscale_all_dim", 0.0)
    usual = yarn_amplitude(factor)
    if above and below:
        usual = yarn_amplitude(factor, above) / yarn_amplitude(factor, abs(below))
    return section.get("attention_factor", usual)


def scaling_from_hf(config: "Rotary", section: Keys, keys: Keys) -> Values:
    original = keys.get(ORIGINAL, section.get(ORIGINAL, config.context_length))
    kind = section.get("rope_type", "default")
    kind = config.hf_rope_keys.kinds.get(kind, kind)
    if kind not in config.rope_scalings:
        if kind != "default":
            _refuse_kind(keys, kind)
        return {}
    values: Values = {"rope_scaling": kind}
    for name, key in _HF_KEYS.get(kind, {}).items():
        values[name] = config.settings[name].read(section, key)
    if kind != "linear":
        values["rope_original_context_length"] = original
    factor = section.get("factor", config.context_length / max(1, original))
    if kind == "yarn" and "attn_factor" in section:
        keys.notes.append(
            "as in transformers and llama.cpp, YaRN's attn_factor is passed over. vLLM applies it."
        )
    if kind == "yarn":
        values |= yarn_fields(section, "", factor, _yarn_amplitude_from_hf(section, factor))
    if kind == "longrope":
        amplitude = section.get("attention_factor", longrope_amplitude(factor, original))
        values |= {name: tuple(map(as_float32, values[name])) for name in LONGROPE_TENSORS}
        values["rope_attention_factor"] = as_float32(amplitude)
    return values


def from_hf(config: "Rotary", section: Keys, keys: Keys) -> Values:
    values = base_from_hf(config, section, keys)
    values |= _size_from_hf(config, section, keys)
    return values | scaling_from_hf(config, section, keys)


def to_hf(config: "Rotary") -> Values:
    kind = config.rope_scaling or "default"
    section: Values = {"rope_type": kind}
    section |= {key: getattr(config, name) for name, key in _HF_KEYS.get(kind, {}).items()}
    if kind == "yarn":
        section["factor"] = config.rope_factor
        section["attention_factor"] = config.rope_attention_factor
        section |= {key: getattr(config, f"rope_{key}") for key in YARN_USUAL}
    if kind == "longrope":
        section["attention_factor"] = config.rope_amplitude()
        section["factor"] = max(1.0, config.context_length / config.rope_original_context_length)
    if kind not in ("default", "linear"):
        section[ORIGINAL] = config.rope_original_context_length
    section["rope_theta"] = config.rope_base
    if "rotary_size" in config.settings:
        section[SHARE] = share_of(config.rotated_size, config.head_size)
    return {key: value for key, value in section.items() if value is not None}


# GGUF


def from_gguf(config: "Rotary", keys: Keys, tensors: dict[str, Tensor]) -> Values:
    is_whole = keys.get("rope.dimension_count", config.head_size) == config.head_size
    if not is_whole and "rotary_size" not in config.settings:
        keys.unsupported.append("it rotates only a part of each head (rope.dimension_count)")
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0.0)) or 1.0
    context = keys.get("rope.scaling.original_context_length", config.context_length)
    amplitude = keys.get("rope.scaling.attn_factor", 1.0)

    values: Values = {"rope_original_context_length": context}
    has_factors = tensors.keys() >= set(LONGROPE_TENSORS.values())
    if "longrope" in config.rope_scalings and has_factors and factor == 1:
        for field, name in LONGROPE_TENSORS.items():
            values[field] = tuple(map(as_float32, tensors.pop(name).numpy().ravel()))
        return values | {"rope_scaling": "longrope", "rope_attention_factor": amplitude}
    if kind == "yarn" and kind in config.rope_scalings:
        stated = keys.get("rope.scaling.yarn_attn_factor", yarn_amplitude(factor))
        if not math.isclose(stated, yarn_amplitude(factor), rel_tol=1e-6):
            keys.notes.append(
                "its rope.scaling.yarn_attn_factor is taken as YaRN's amplitude, as transformers "
                "takes attention_factor. llama.cpp passes over that key: to agree with it, give "
                "--set rope_attention_factor=none."
            )
        damping = yarn_amplitude(factor, abs(keys.get("rope.scaling.yarn_log_multiplier", 0.0)))
        amplitude *= keys.get("rope.scaling.yarn_attn_factor", yarn_amplitude(factor) / damping)
        values |= yarn_fields(keys, "rope.scaling.yarn_", factor, amplitude)
        return values | {"rope_scaling": kind}

    keys.expect("rope.scaling.attn_factor", 1.0)
    if kind not in ("none", "linear"):
        _refuse_kind(keys, kind)
    if kind == "linear" and factor != 1:
        return {"rope_scaling": kind, "rope_factor": factor}
    return {}


def to_gguf(config: "Rotary") -> Values:
    kind = config.rope_scaling
    scaling: Values = {}
    if kind in ("linear", "yarn"):
        scaling = {"type": kind, "factor": config.rope_factor}
    if kind in ("yarn", "longrope"):
        scaling["original_context_length"] = config.rope_original_context_length
        # llama.cpp applies YaRN's usual amplitude by itself, and multiplies that by this key.
        usual = yarn_amplitude(config.rope_factor) if kind == "yarn" else 1.0
        scaling["attn_factor"] = (
            config.rope_attention_factor and config.rope_attention_factor / usual
        )
    if kind == "yarn":
        scaling |= {f"yarn_{key}": getattr(config, f"rope_{key}") for key in YARN_USUAL}
    stored = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    return {"rope.dimension_count": config.rotated_size} | stored
