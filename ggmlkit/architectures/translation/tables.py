"""What all directions share: fields from keys, tensors under other names, and a check of what was written."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from ...errors import UnsupportedError, listing
from ...formats.state_dicts import dimension
from ...formats.writing.target import Request
from ...registry import Checkpoint, Tensor, assumed
from ...registry.stacks import reshaped
from ..base import Architecture, Keys, Values
from ..base.architecture import Tensors
from ..base.families import Family
from ..base.settings import REQUIRED, Setting

Locate = Callable[[Setting], tuple[Keys, str] | None]  # where a format keeps a field
# An unknown key with one of these words in its name may well change the result.
_COMPUTING_WORDS = re.compile(
    "rope|rotary|alibi|position|att(entio)?n|window|causal|head|sink|scal|multiplier|cap|clip|clamp|norm|bias"
    "|_act|activation|expert|moe|layer|logit|residual|embed|pooling"
)


def our_overrides(family: Family, checkpoint: Checkpoint) -> Values:
    return {name: value for name, value in checkpoint.overrides.items() if name in family.settings}


def their_overrides(family: Family, checkpoint: Checkpoint) -> Values:
    return {name: value for name, value in checkpoint.overrides.items() if name not in family.settings}


def draft(family: Family, locate: Locate, overrides: Values, source: str) -> Architecture:
    """The config from the fields that are stored key for key. Those that tensors tell are 1 for now."""
    values: Values = {}
    guessed = []
    for name, setting in family.settings.items():
        keys, key = locate(setting) or (None, "")
        if setting.measured:
            values[name] = 1
        elif keys is not None:
            if key in keys or setting.default is REQUIRED:
                values[name] = setting.read(keys, key)
            elif key in keys.values and setting.optional:  # null
                values[name] = None
            if setting.noted and keys.stated.get(key) is None:
                guessed.append((keys, key, name))
    config = family(**values | overrides)
    for keys, key, name in guessed:
        keys.notes.append(assumed(name, getattr(config, name), f"{source} has no {key}"))
    return config


def measure(family: Family, tensors: Tensors, origin: object, locate: Locate | None = None) -> Values:
    """The fields that tensors tell. A key that says otherwise gets a note."""
    values = {}
    for name, setting in family.settings.items():
        if setting.measured:
            values[name] = dimension(tensors, *setting.measured, origin)
            keys, key = (locate and locate(setting)) or (None, "")
            if keys is not None and keys.get(key, values[name]) != values[name]:
                keys.notes.append(f"the config gives {key} {keys.values[key]}; the tensors' {values[name]} is used.")
    return values


def judge_unread(keys: Keys, harmless: Iterable[str], *, strict: bool) -> None:
    """Of the keys that nothing has read, refuse those that may change the result, and name the others."""
    globs, unknown = tuple(harmless), []
    for path, value in keys.unread():
        spellings = (path, path.rpartition(".")[2])
        if not value or any(fnmatchcase(spelling, glob) for spelling in spellings for glob in globs):
            continue
        if strict and _COMPUTING_WORDS.search(path):
            keys.unsupported.append(f"its {path} is {value!r:.40}, which ggmlkit does not compute for it")
        else:
            unknown.append(path)
    if unknown:
        keys.notes.append(
            f"the config has keys that are no part of the architecture, and are not used: {listing(unknown, 9)}."
        )


def renamed(tensors: Tensors, names: Mapping[str, str]) -> dict[str, Tensor]:
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def viewed(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    """From Hugging Face's arrangement to ours, and in the table's order, since files put layer 10 before 2."""
    rows = (row for name, row in config.table.items() if name in tensors)
    shaped = ((row, reshaped(tensors[row.name], row.shape) if row.hf_shape else tensors[row.name]) for row in rows)
    return {row.name: row.view.apply(tensor) if row.view else tensor for row, tensor in shaped}


def arranged(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    """The tensors under our names, in Hugging Face's arrangement."""
    found = {}
    for name, tensor in tensors.items():
        row = config.table[name]
        undone = row.view.undo(tensor) if row.view else tensor
        found[name] = reshaped(undone, row.hf_shape) if row.hf_shape else undone
    return found


def as_hf(family: Family, checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.replace(tensors=arranged(family.of(checkpoint), checkpoint.tensors))


def translated(listed: Checkpoint, config: Architecture, tensors: Tensors, notes: Iterable[str]) -> Checkpoint:
    """The canonical checkpoint. Assumptions that the user has since settled are left out."""
    found = replace(
        listed, architecture=config.names.ours, config=config.as_config(), tensors=tensors, canonical=True, overrides={}
    )
    settled = our_overrides(type(config), listed)
    return found.noting(*notes).replace(config={name: found.config[name] for name in settled})


def refused(listed: Checkpoint, config: Architecture | None, causes: Iterable[str]) -> Checkpoint:
    """It keeps its own names, so that it can still be copied."""
    found = replace(listed, unsupported=tuple(dict.fromkeys(causes)))
    if config is not None and config.loads_canonical(listed):
        return replace(found, architecture=config.names.in_gguf, config=config.as_config())
    return found


def compare(config: Architecture, restored: Architecture, request: Request, remedy: str) -> None:
    """Refuse what a reader would not get back from the keys that are about to be written."""
    ours, theirs = config.as_config(), restored.as_config()
    lost = [name for name in ours if name in theirs and not _same(ours[name], theirs[name])]
    if lost and config.shapes() != restored.shapes():  # nothing could read it, so not even with --lossy
        raise UnsupportedError(f"{request.to} has no room for this model's {lost[0]} of {ours[lost[0]]}. {remedy}.")
    for name in lost:
        if config.settings[name].minor:
            request.warn_of_assumption(name, ours[name], theirs[name])
        else:
            request.cannot_store(f"{name} = {ours[name]!s:.60} (its readers use {theirs[name]!s:.60})", remedy)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) and isinstance(b, float) else bool(a == b)
