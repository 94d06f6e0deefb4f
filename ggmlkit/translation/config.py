"""A family's settings from a container's keys, and whether some keys would give them back."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import oslex

from ..checkpoint import Checkpoint, Tensor, assumed
from ..errors import UnsupportedError, listing
from ..formats.state_dicts import dimension
from ..formats.writing.target import Request
from ..models import Family
from ..nn import Architecture, Keys, Values
from ..nn.settings import REQUIRED, Setting

Kind = TypeVar("Kind", bound=Architecture)
Locate = Callable[[Setting], tuple[Keys, str] | None]  # where a format keeps a setting
# An unknown key with one of these words in its name may well change the result.
_COMPUTING_WORDS = re.compile(
    "rope|rotary|alibi|position|att(entio)?n|window|causal|head|sink|scal|multiplier|cap|clip|clamp|norm|bias"
    "|_act|activation|expert|moe|layer|logit|residual|embed|pooling|rotat|hadamard"
)


def our_overrides(family: Family, checkpoint: Checkpoint) -> Values:
    """The values that were set under our names."""
    return {name: value for name, value in checkpoint.overrides.items() if name in family.settings}


def their_overrides(family: Family, checkpoint: Checkpoint) -> Values:
    """And those that were set under the file's."""
    return {
        name: value for name, value in checkpoint.overrides.items() if name not in family.settings
    }


def draft(family: type[Kind], locate: Locate, overrides: Values, source: str) -> Kind:
    """The config from the settings that are stored key for key. What tensors tell is 1 for now."""
    values: Values = {}
    guessed = []
    for name, setting in family.settings.items():
        place = locate(setting)
        if setting.measured:
            values[name] = 1
        elif place:
            keys, key = place
            if key in keys or setting.default is REQUIRED:
                values[name] = setting.read(keys, key)
            elif key in keys.values and setting.optional:  # it is null
                values[name] = None
            if setting.noted and keys.stated.get(key) is None:
                guessed.append((keys, key, name))
    config = family(**values | overrides)
    for keys, key, name in guessed:
        keys.notes.append(assumed(name, getattr(config, name), f"{source} has no {key}"))
    return config


def measure(
    family: Family, tensors: Mapping[str, Tensor], origin: object, locate: Locate | None = None
) -> Values:
    """The settings that tensors tell. A key that says otherwise gets a note."""
    values = {}
    for name, setting in family.settings.items():
        if not setting.measured:
            continue
        size = values[name] = dimension(tensors, *setting.measured, origin)
        place = locate(setting) if locate else None
        if place:
            keys, key = place
            if keys.get(key, size) != size:
                keys.notes.append(
                    f"the config gives {key} {keys.values[key]}; the tensors' {size} is used."
                )
    return values


def matches(path: str, globs: Iterable[str]) -> bool:
    """By the whole path of a key, or by its last part."""
    spellings = (path, path.rpartition(".")[2])
    return any(fnmatchcase(spelling, glob) for glob in globs for spelling in spellings)


def judge_unread(keys: Keys, harmless: Iterable[str], ignored: Iterable[str] = ()) -> None:
    """Of the keys that nothing has read, refuse those that may change the result. Name the rest."""
    unused = []
    for path, value in keys.unread():
        if not value or matches(path, harmless):
            continue
        if _COMPUTING_WORDS.search(path) and not matches(path, ignored):
            keys.unsupported.append(
                f"its {path} is {value!r:.40}, which ggmlkit does not compute for it "
                f"(if that changes nothing, give --ignore-key {oslex.quote(path)})"
            )
        else:
            unused.append(path)
    if unused:
        keys.notes.append(
            "the config has keys that are no part of the architecture, and are not used: "
            f"{listing(unused, 9)}."
        )


def is_same(a: Any, b: Any) -> bool:
    """Formats keep a float to float32's precision."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-6)
    return bool(a == b)


def refuse_losses(
    config: Architecture, restored: Architecture, request: Request, remedy: str
) -> None:
    """`restored` is what a reader would get back from the keys that are about to be written."""
    ours = config.as_config()
    theirs = restored.as_config()
    lost = [name for name in ours if name in theirs and not is_same(ours[name], theirs[name])]
    if lost and config.table.shapes() != restored.table.shapes():
        # Nothing could read it, so --lossy does not help.
        raise UnsupportedError(
            f"{request.to} has no room for this model's {lost[0]} of {ours[lost[0]]}. {remedy}."
        )
    for name in lost:
        if config.settings[name].minor:
            request.warn_of_assumption(name, ours[name], theirs[name])
        else:
            request.cannot_store(
                f"{name} = {ours[name]!s:.60} (its readers use {theirs[name]!s:.60})", remedy
            )
