"""An architecture's keys that llama.cpp would miss or reject in a GGUF, and the values that mend
them.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..checkpoint import Checkpoint
from ..checkpoint.names import EMBEDDING, layer_of
from ..errors import Error
from ..formats import gguf
from ..formats.gguf.container import typed
from ..formats.gguf.faults import Fault
from ..nn import Values
from .gguf import HEAD_SIZES, needed_keys, stored_keys, whole_config, whole_key


def _setting(stored: Checkpoint, values: Values) -> tuple[str, ...]:
    """The flags that give keys these values, in llama.cpp's types."""
    flags: list[str] = []
    for key, value in values.items():
        name = whole_key(stored.architecture, key)
        if _has_wrong_type(stored, key, value):
            flags += ["--remove-meta", name]
        flags += ["--meta", f"{name}={json.dumps(value)}"]
    return tuple(flags)


def _has_wrong_type(stored: Checkpoint, key: str, value: object) -> bool:
    present = stored.metadata.get(whole_key(stored.architecture, key))
    wanted = typed(value)
    are_scalars = isinstance(wanted, np.generic) and isinstance(present, np.generic | str)
    return are_scalars and type(present) is not type(wanted)


def _measured_counts(stored: Checkpoint, stated: Values) -> list[Values]:
    """What the tensors tell of each count, if the others are right."""

    def length(name: str, axis: int) -> int:
        shapes = (tensor.shape for full, tensor in stored.tensors.items() if full.endswith(name))
        return next((shape[axis] for shape in shapes if len(shape) > 1), 0)

    def number(key: str) -> int:
        return int(stated[key]) if type(stated.get(key)) is int else 0

    queries = length("attn_output.weight", -1)
    heads = number("attention.head_count")
    head_size = (
        number(HEAD_SIZES[0]) or number("rope.dimension_count") or queries // max(1, heads) or 1
    )
    layers = [layer for layer in map(layer_of, stored.tensors) if layer is not None]
    counts = {
        "block_count": 1 + max(layers, default=-1),
        "embedding_length": length(EMBEDDING, -1),
        "feed_forward_length": length("ffn_down.weight", -1),
        "expert_count": length("ffn_down_exps.weight", 0),
        "expert_feed_forward_length": length("ffn_down_exps.weight", -1),
        "attention.head_count": queries // head_size,
        "attention.head_count_kv": length("attn_k.weight", 0) // head_size,
    }
    changes = [{key: count} for key, count in counts.items()] + [
        dict.fromkeys(HEAD_SIZES, queries // max(1, heads))
    ]
    return [
        change
        for change in changes
        if all(0 < count != stated.get(key) for key, count in change.items())
    ]


def wrong_counts(stored: Checkpoint) -> Fault | None:
    """Of a file whose keys do not describe its tensors: one count, or else all, that would make
    them.
    """
    stated = gguf.own_keys(stored.metadata, stored.architecture)
    changes = _measured_counts(stored, stated)
    together = {
        key: count for change in changes for key, count in change.items() if key not in HEAD_SIZES
    }
    for change in filter(None, [*changes, together]):
        keys = {f"{stored.architecture}.{key}": typed(count) for key, count in change.items()}
        with suppress(Error):
            whole_config(replace(stored, metadata={**stored.metadata, **keys}))
            causes = (
                f"{stored.architecture}.{key} is {stated.get(key, 'missing')!s:.20}, and its "
                f"tensors make it {count}"
                for key, count in change.items()
            )
            return Fault("; ".join(causes), _setting(stored, change))
    return None


def key_faults(stored: Checkpoint) -> Iterator[Fault]:
    """Where ggmlkit assumes a value, that is the one proposed."""
    config = whole_config(stored)
    if config is None:
        return
    for key, value in stored_keys(config).items():
        name = whole_key(stored.architecture, key)
        if name not in stored.metadata and key in needed_keys(config):
            yield Fault(
                f"it lacks the key {name}, which is assumed to be {value}",
                _setting(stored, {key: value}),
            )
        elif _has_wrong_type(stored, key, value):
            yield Fault(
                f"its key {name} is no {typed(value).dtype}", _setting(stored, {key: value})
            )
