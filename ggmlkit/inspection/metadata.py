"""A file's keys as it has them."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from ..checkpoint import Checkpoint
from ..errors import Error, listing
from ..formats import adapter_files, hf, safetensors
from ..formats.gguf.container import plain, type_name

MAX_DEPTH = 16
MAX_VALUES = 1 << 22
_SCALARS = {str: "string", bool: "bool", int: "integer", float: "float", type(None): "null"}
# The keys of the first of these that a model has go by their own names. Those of the others have
# its name before them.
_DOCUMENTS = (hf.CONFIG, adapter_files.CONFIG, safetensors.METADATA)


class Entry(NamedTuple):
    type: str
    value: Any  # as JSON can hold it


def _of_gguf(value: Any) -> Any:
    return [_of_gguf(array) for array in value] if isinstance(value, tuple) else plain(value)


def _flat(values: Mapping[Any, Any], origin: str) -> Iterator[tuple[str, Entry]]:
    """Nested keys are joined with "/". A pickle's tensors and other objects are left out."""
    budget = iter(range(MAX_VALUES))

    def is_plain(value: Any, depth: int) -> bool:
        if next(budget, None) is None:
            raise Error(
                f"{origin} holds over {MAX_VALUES:,} values, which are too many to list. "
                "Leave out --metadata."
            )
        if type(value) in (list, tuple, dict) and depth < MAX_DEPTH:
            items = [*value, *value.values()] if isinstance(value, dict) else value
            return all(is_plain(item, depth + 1) for item in items)
        return type(value) in _SCALARS

    def walk(section: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Entry]]:
        for key, value in section.items():
            if is_plain(key, depth) and isinstance(value, dict) and value and depth < MAX_DEPTH:
                yield from walk(value, f"{prefix}{key}/", depth + 1)
            elif is_plain(value, depth):
                yield (
                    f"{prefix}{key}",
                    Entry(
                        _SCALARS.get(type(value)) or f"{type(value).__name__}[{len(value)}]", value
                    ),
                )

    return walk(values, "", 0)


def entries(checkpoint: Checkpoint) -> dict[str, Entry]:
    stored = (checkpoint.stored or checkpoint).metadata
    if checkpoint.format == "gguf":
        return {key: Entry(type_name(value), _of_gguf(value)) for key, value in stored.items()}
    main = next((name for name in _DOCUMENTS if isinstance(stored.get(name), dict)), None)
    others = {
        name: values for name, values in stored.items() if name != main and (values or not main)
    }
    return dict(_flat({**(stored[main] if main else {}), **others}, checkpoint.name))


def value_of(checkpoint: Checkpoint, key: str) -> Any:
    found = entries(checkpoint)
    if key in found:
        return found[key].value
    similar = [name for name in found if key in name] or get_close_matches(key, found)
    remedy = f"Did you mean {listing(similar)}?" if similar else "--metadata lists the keys."
    raise Error(f"{checkpoint.name} has no key {key}. {remedy}")
