"""A folder whose matrices stay in their blocks, and which of them can."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...checkpoint import Checkpoint, Tensor
from ...formats.quantised.library import Library
from ...nn import Architecture, Packing
from ...quant import StorageType
from ..tensors import Tensors

Arrange = Callable[[Architecture, Tensors], dict[str, Tensor]]
Prefers = Callable[[Architecture], list[Packing]]  # to those that transformers takes


def ways_of(config: Architecture, names: Sequence[str], prefers: Prefers) -> list[Packing]:
    """How a folder holds each of those tensors."""
    packings = [each for each in config.packings() if each.pack and not each.quantised]
    usual = [each for each in packings if not each.is_of_mlx]
    rows = (row for row in config.table.values() if row.hf)
    alone = [Packing((row.name,), {str(row.hf): row.folder_shape}, list, list) for row in rows]
    left = set(names)
    ways = []
    for packing in (*prefers(config), *usual, *alone):
        if left.issuperset(packing.ours):
            left.difference_update(packing.ours)
            ways.append(packing)
    return ways


def _pack(packing: Packing, tensors: Tensors) -> dict[str, Tensor]:
    assert packing.pack
    theirs = packing.pack([tensors[name] for name in packing.ours])
    return dict(zip(packing.theirs, theirs, strict=True))


def packed_in_blocks(config: Architecture, tensors: Tensors, prefers: Prefers) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for packing in ways_of(config, list(tensors), prefers):
        found |= _pack(packing, tensors)
    return found


@dataclass
class FolderHolding:
    """It finds out by moving a stand-in, none of whose bytes is read."""

    library: Library
    config: Architecture
    model: Checkpoint
    arranged: Arrange
    prefers: Prefers
    floats: StorageType | None = None

    @cached_property
    def _ways(self) -> dict[str, Packing]:
        ways = ways_of(self.config, list(self.model.tensors), self.prefers)
        return {name: packing for packing in ways for name in packing.ours}

    def stored_as(self, name: str, kind: StorageType) -> dict[str, Tensor]:
        """The folder's tensors, if this one and all that are packed with it have that type."""
        if name not in self._ways:
            return {}
        packing = self._ways[name]
        arranged = self.arranged(
            self.config, {own: self.model.tensors[own] for own in packing.ours}
        )
        return _pack(packing, {own: replace(each, storage=kind) for own, each in arranged.items()})

    def holds(self, name: str, kind: StorageType) -> bool:
        stored = self.stored_as(name, kind)
        return bool(stored) and all(
            theirs.endswith(".weight") and each.storage is kind for theirs, each in stored.items()
        )

    def keeps_blocks(self, name: str, kind: StorageType) -> bool:
        stand_in = replace(self.model.tensors[name], storage=kind)
        return self.arranged(self.config, {name: stand_in})[name].storage is kind

    def ties(self) -> list[list[str]]:
        joined = (each.ours for each in self._ways.values() if len(each.theirs) < len(each.ours))
        return [list(names) for names in dict.fromkeys(joined)]
