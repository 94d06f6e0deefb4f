"""How two models differ, whatever their formats."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..architectures import canonical_if_sound, is_quantised_folder
from ..formats.gguf.model_keys import RESCALED
from ..loading import Location, as_checkpoint
from ..registry import Checkpoint, Tensor, Vocabulary
from ..registry.names import EMBEDDING, OUTPUT

_SETTINGS = (
    "kind",
    "bos",
    "eos",
    "stops",
    "add_bos",
    "add_space",
    "splits",
    "nfc",
    "normalisers",
    "drops_spaces",
    "chat_template",
)


def _distance(ours: Tensor, theirs: Tensor) -> dict[str, Any]:
    if ours.shape != theirs.shape:
        return {"shapes": [list(ours.shape), list(theirs.shape)], "error": None, "max_difference": None}
    error = energy = largest = 0.0
    for pair in zip(ours.decoded_pieces(), theirs.decoded_pieces(), strict=True):
        with np.errstate(all="ignore"):
            a, b = (values.astype(np.float64) for values in pair)
            same = (a == b) | (np.isnan(a) & np.isnan(b))
            miss = np.where(same, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))
            error, energy = error + float((miss * miss).sum()), energy + float((a * a)[np.isfinite(a)].sum())
        largest = max(largest, float(miss.max()))
    return {"error": math.sqrt(error / energy) if energy else math.inf if error else 0.0, "max_difference": largest}


def _changes(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, list[Any]]:
    pairs = {key: [ours.get(key), theirs.get(key)] for key in {**ours, **theirs}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _vocabulary_changes(ours: Vocabulary | None, theirs: Vocabulary | None) -> dict[str, Any]:
    settings = (
        {"size": len(each)} | {key: getattr(each, key) for key in _SETTINGS} if each else {} for each in (ours, theirs)
    )
    changes: dict[str, Any] = _changes(*settings)
    for field in ("tokens", "types", "scores", "merges") if ours and theirs else ():
        pairs = enumerate(zip(getattr(ours, field), getattr(theirs, field)))
        if differing := [(index, pair) for index, pair in pairs if pair[0] != pair[1]]:
            changes[field] = {"count": len(differing), "first_id": differing[0][0], "first": list(differing[0][1])}
    return changes


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    rescaled = checkpoint.format == "gguf" and checkpoint.metadata.get(RESCALED)
    return {"architecture": checkpoint.architecture, **checkpoint.config, **({"rescaled": True} if rescaled else {})}


def _untied_like(ours: Checkpoint, theirs: Checkpoint) -> Mapping[str, Tensor]:
    """A tied output is the embedding, and is compared as such with an output that is stored."""
    tied = OUTPUT in theirs.tensors and OUTPUT not in ours.tensors and EMBEDDING in ours.tensors
    return {**ours.tensors, OUTPUT: ours.tensors[EMBEDDING]} if tied else ours.tensors


def diff(model: Location | Checkpoint, other: Location | Checkpoint) -> dict[str, Any]:
    """Differences as [model's, other's]. A tensor's `error` is relative to the model's root mean square."""
    first, second = as_checkpoint(model), as_checkpoint(other)
    kinds = {(each.format, each.architecture, each.canonical) for each in (first, second)}
    if len(kinds) > 1 or any(map(is_quantised_folder, (first, second))):  # no common names
        first, second = canonical_if_sound(first), canonical_if_sound(second)
    ours, theirs = _untied_like(first, second), _untied_like(second, first)
    return {
        "config": _changes(*(_settings(each) for each in (first, second))),
        "vocabulary": _vocabulary_changes(first.vocabulary, second.vocabulary),
        "only_in_model": [name for name in ours if name not in theirs],
        "only_in_other": [name for name in theirs if name not in ours],
        "tensors": [
            {"name": name, "types": [tensor.type, theirs[name].type], **_distance(tensor, theirs[name])}
            for name, tensor in ours.items()
            if name in theirs
        ],
    }
