"""Translating tensor names between ours and a format's."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from ..registry import Tensor


class Naming:
    """A table from our names to theirs. `{}` stands for a layer's number, and .weight or .bias may follow."""

    def __init__(self, theirs: Mapping[str, str]) -> None:
        self._theirs = theirs
        self._ours = {other: name for name, other in theirs.items()}

    def ours(self, name: str) -> str:
        return _translate(name, self._ours)

    def theirs(self, name: str) -> str:
        return _translate(name, self._theirs)

    def adopt(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {self.ours(name): tensor for name, tensor in tensors.items()}

    def give(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {self.theirs(name): tensor for name, tensor in tensors.items()}


def _translate(name: str, table: Mapping[str, str]) -> str:
    layer = re.search(r"(?<=\.)\d+(?=\.)", name)
    pattern = name.replace(f".{layer[0]}.", ".{}.", 1) if layer else name
    for suffix in ("", ".weight", ".bias"):
        if pattern.endswith(suffix) and (found := table.get(pattern.removesuffix(suffix))):
            return found.format(layer and layer[0]) + suffix
    return name


def matching(tensors: Mapping[str, Tensor], glob: str) -> dict[str, Tensor]:
    """By our name, with or without .weight, by its role, or by the file's name."""

    def spellings(name: str) -> tuple[str, ...]:
        return name, name.removesuffix(".weight"), role(name), tensors[name].source_name

    return {
        name: tensor
        for name, tensor in tensors.items()
        if any(spelling == glob or fnmatchcase(spelling, glob) for spelling in spellings(name))
    }


def with_alias(name: str, tensor: Tensor) -> str:
    """For a message: our name, and the file's if that differs."""
    return name if tensor.source_name in ("", name) else f"{name} ({tensor.source_name})"


def role(name: str) -> str:
    """`attn_q` for `blk.3.attn_q.weight`."""
    return name.removesuffix(".weight").rpartition(".")[2]
