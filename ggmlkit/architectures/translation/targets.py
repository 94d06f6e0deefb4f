"""The formats that each family can be written in."""

from ... import formats
from ...formats.writing.target import Target
from .. import native
from ..base.families import Family, families
from . import ggml, gguf, hf

FORMATS = list(dict.fromkeys(["gguf", *native.TARGETS["llama"], *formats.TARGETS]))


def targets_of(family: Family) -> dict[str, Target]:
    by_tables = {"gguf": gguf.target(family), "ggml": ggml.target(family), "hf": hf.target(family)}
    found = by_tables | native.TARGETS.get(family.names.ours, {})
    return {name: target for name in FORMATS if (target := found.get(name))}


def all_targets() -> list[tuple[str, Target]]:
    return [*formats.TARGETS.items(), *(item for family in families().values() for item in targets_of(family).items())]
