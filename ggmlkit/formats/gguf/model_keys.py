"""The keys that stand under the name of a model's architecture, and its sampling defaults."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..reading.documents import Document
from .container import plain

ARCHITECTURE = "general.architecture"
RESCALED = "ggmlkit.rescaled"
_SAMPLING = {
    "temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}  # fmt: skip
# llama.cpp's own settings, which a generation_config.json may carry under the same names.
_OTHER_SAMPLERS: dict[str, type] = {
    "sequence": str, "xtc_probability": float, "xtc_threshold": float, "penalty_last_n": int,
    "penalty_repeat": float, "mirostat": int, "mirostat_tau": float, "mirostat_eta": float,
}  # fmt: skip


def own_keys(metadata: Mapping[str, Any], architecture: str | None) -> dict[str, Any]:
    """The architecture's keys without its name, in Python's types."""
    prefix = f"{architecture}."
    return {
        key.removeprefix(prefix): plain(value)
        for key, value in metadata.items()
        if key.startswith(prefix)
    }


def read_sampling(keys: Document) -> dict[str, float]:
    stated = {name: keys.maybe(f"general.sampling.{key}", float) for name, key in _SAMPLING.items()}
    return {name: value for name, value in stated.items() if value is not None}


def sampling_keys(sampling: Mapping[str, float]) -> dict[str, Any]:
    if not abs(sampling.get("top_k", 0)) < 1 << 31:
        raise Document(sampling, "the model's sampling defaults").wrong("top_k", "a 32-bit number")
    return {
        f"general.sampling.{_SAMPLING[name]}": np.int32(value) if name == "top_k" else float(value)
        for name, value in sampling.items()
    }


def other_sampler_keys(generation: Document) -> dict[str, Any]:
    stated: dict[str, Any] = {
        key: generation.need(key, kind)
        for key, kind in _OTHER_SAMPLERS.items()
        if key in generation
    }
    huge = [key for key, value in stated.items() if type(value) is int and abs(value) >> 31]
    if huge:
        raise generation.wrong(huge[0], "a 32-bit number")
    return {
        f"general.sampling.{key}": np.int32(value) if type(value) is int else value
        for key, value in stated.items()
    }
