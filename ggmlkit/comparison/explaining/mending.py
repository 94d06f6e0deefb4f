"""The `ggmlkit convert` command that mends some faults, and keeps the file's types."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import oslex

from ...checkpoint import Checkpoint
from ...checkpoint.names import EMBEDDING, OUTPUT
from ...formats.writing.file_types import FILE_TYPES, GUESSED, main_type
from .findings import Fault


class Place(NamedTuple):
    """A model as the command line names it."""

    path: str
    base: str | None = None  # if the path is an adapter's

    @classmethod
    def of(cls, model: Checkpoint) -> "Place | None":
        """None for one that was changed after it was opened."""
        is_as_stored = model.stored is not None and model.files
        return cls(model.name) if is_as_stored else None


def _argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def _out(model: Checkpoint) -> list[str]:
    """A free name beside the model's own, in the current folder."""
    source = Path(model.name)
    if model.format == "hf":
        stem = source.absolute().parent.name
        suffix = ""
    else:
        stem = source.stem
        suffix = source.suffix
    names = (f"{stem}-mended{number or ''}{suffix}" for number in range(1000))
    name = _argument(next(name for name in names if not Path(name).exists()))
    return [name] if suffix == ".gguf" else [name, "--to", model.format]


def _type_flags(model: Checkpoint) -> list[str]:
    """For another conversion in the same mix of types."""
    matrices = {name: each for name, each in model.tensors.items() if len(each.shape) > 1}
    inner = [each for name, each in matrices.items() if name not in (EMBEDDING, OUTPUT)]
    return ["--outtype", _stated_mix(model) or main_type(inner).name]


def _stated_mix(model: Checkpoint) -> str | None:
    number = model.metadata.get("general.file_type", GUESSED)
    return next((name for name, each in FILE_TYPES.items() if each == number != GUESSED), None)


def command(faults: Sequence[Fault], model: Checkpoint, ours: Place, theirs: Place) -> str:
    if all(fault.parts for fault in faults):
        words = [_argument(ours.path), *_out(model), "--from", _argument(theirs.path)]
        words += ["--base", _argument(theirs.base)] if theirs.base else []
        for part in dict.fromkeys(part for fault in faults for part in fault.parts):
            words += ["--take", part]
    else:
        words = [_argument(theirs.base or theirs.path), *_out(model), *_type_flags(model)]
        words += ["--lora", _argument(theirs.path)] if theirs.base else []
    words += [flag for flags in dict.fromkeys(fault.flags for fault in faults) for flag in flags]
    return oslex.join(["ggmlkit", "convert", *words])
