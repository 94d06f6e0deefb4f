"""The keys and values that a backend keeps for one sequence."""

from collections.abc import Callable, Iterable

import numpy as np

from ..quant import Array
from .ops import Attention

GRANULE = 256  # positions
UNBOUNDED = 1 << 40
Shape = tuple[int, ...]


def ring_size(layer: Attention, batch: int) -> int:
    """The most positions that a layer keeps: its window, and a batch. Position p lies in slot p % size."""
    if layer.window is None:
        return UNBOUNDED
    needed = layer.window + batch
    return needed + -needed % GRANULE


class Cache:
    """Two arrays for each layer, whose second axis grows with use. Each backend chooses their shapes."""

    def __init__(
        self,
        layers: Iterable[Attention],
        batch: int,
        shapes: Callable[[Attention, int], list[Shape]],
        allocate: Callable[[Shape], Array],
    ) -> None:
        self._rings = {layer: ring_size(layer, batch) for layer in layers}
        self._windows = {(layer.window, ring) for layer, ring in self._rings.items() if layer.window}
        self._layer_shapes, self._allocate = shapes, allocate
        self.capacity = self._goal = 0
        self._furthest = 0  # the greatest length since the sequence was last empty
        self.arrays = [allocate(shape) for shape in self._shapes(0)]
        self.addresses = np.zeros(len(self.arrays), np.int64)

    def _shapes(self, capacity: int) -> list[Shape]:
        layers = (self._layer_shapes(layer, min(capacity, ring)) for layer, ring in self._rings.items())
        return [shape for shapes in layers for shape in shapes]

    def can_resume(self, length: int) -> bool:
        """Whether it still holds all that the token after the first `length` attends to."""
        return all(max(0, length + 1 - window) >= self._furthest - ring for window, ring in self._windows)

    def reserve(self, start: int, stop: int) -> None:
        """Make room for the positions that are about to be written."""
        self._furthest = max(stop, self._furthest if start else 0)
        if stop <= self.capacity:
            return
        wanted = max(stop, self.capacity * 3 // 2, self._goal)
        # Arrays grow one by one, to spare memory. If that is interrupted, the next call must finish it.
        self.capacity, self._goal = 0, wanted + -wanted % GRANULE
        for index, shape in enumerate(self._shapes(self._goal)):
            old = self.arrays[index]
            if old.shape != shape:
                new = self._allocate(shape)
                new[:, : old.shape[1]] = old
                self.arrays[index] = new
            self.addresses[index] = self.arrays[index].ctypes.data
        self.capacity = self._goal
