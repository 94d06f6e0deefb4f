"""A table from our tensor names to a format's."""

import re
from collections.abc import Mapping

from ...checkpoint import Tensor


class Naming:
    """`{}` stands for a layer's number, and .weight or .bias may follow."""

    def __init__(self, theirs: Mapping[str, str]) -> None:
        self._theirs = theirs
        self._ours = {other: name for name, other in theirs.items()}

    def theirs(self, name: str) -> str:
        return _translate(name, self._theirs)

    def ours(self, name: str) -> str:
        return _translate(name, self._ours)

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
