"""What a backend keeps of one sequence: keys and values, and recurrent states."""

from collections.abc import Callable, Mapping

import numpy as np

from ..quant import Array
from .ops import Caching, Recurrent
from .structure import Graph

GRANULE = 256  # positions
UNBOUNDED = 1 << 40
Shape = tuple[int, ...]


def ring_size(layer: Caching, batch: int) -> int:
    """The most positions that a layer keeps: its window, and a batch.

    Position p lies in slot p % size.
    """
    if layer.window is None:
        return UNBOUNDED
    needed = layer.window + batch
    return needed + -needed % GRANULE


class RecurrentStates:
    """The recurrent nodes' states. They cannot go back, so one earlier copy of them is kept."""

    def __init__(self, numbers: Mapping[Recurrent, int]) -> None:
        self._numbers = numbers
        self.arrays = [np.zeros(node.state_shape, np.float32) for node in numbers]
        self.addresses = np.array([array.ctypes.data for array in self.arrays], np.int64)
        self.length: int | None = (
            0  # of the sequence that they sum up. None while a batch changes them
        )
        self._copies: list[Array] = []
        self._copied_length = 0

    def of(self, node: Recurrent) -> Array:
        return self.arrays[self._numbers[node]]

    def save(self) -> None:
        self._copied_length = 0
        self._copies = [array.copy() for array in self.arrays]
        self._copied_length = self.length or 0

    def resume(self, length: int) -> int:
        """Go back to that length if they can, or else to an earlier one. Returns which."""
        if not self.arrays or length == self.length:
            return length
        self.length = None
        if self._copied_length > length:
            self._copied_length = 0
        for number, array in enumerate(self.arrays):
            array[:] = self._copies[number] if self._copied_length else 0
        self.length = self._copied_length
        return self.length


class Cache:
    """Two arrays for each layer, whose second axis grows with use.

    Each backend chooses their shapes.
    """

    def __init__(
        self,
        graph: Graph,
        batch: int,
        shapes: Callable[[Caching, int], list[Shape]],
        allocate: Callable[[Shape], Array],
    ) -> None:
        self.states = RecurrentStates(graph.states)
        self._layers = graph.layers
        self._rings = {layer: ring_size(layer, batch) for layer in graph.cache_writers}
        self._windows = {
            (layer.window, ring) for layer, ring in self._rings.items() if layer.window
        }
        self._layer_shapes = shapes
        self._allocate = allocate
        self.capacity = self._goal = 0
        self._furthest = 0  # the greatest length since the sequence was last empty
        self.arrays = [allocate(shape) for shape in self._shapes(0)]
        self.addresses = np.zeros(len(self.arrays), np.int64)

    def _shapes(self, capacity: int) -> list[Shape]:
        shapes = []
        for layer, ring in self._rings.items():
            slots = layer.slots(min(capacity, ring))
            shapes += self._layer_shapes(layer, slots + -slots % GRANULE)
        return shapes

    def keys_and_values(self, layer: Caching) -> tuple[Array, Array]:
        first = 2 * self._layers[layer]
        return self.arrays[first], self.arrays[first + 1]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.arrays, *self.states.arrays))

    def copy_from(self, other: "Cache") -> None:
        """Become a second cache of the other's sequence."""
        self.reserve(0, other.capacity)
        self._furthest = other._furthest
        self.states.length = other.states.length
        for ours, theirs in zip(self.arrays, other.arrays):
            ours[:, : theirs.shape[1]] = theirs
        for ours, theirs in zip(self.states.arrays, other.states.arrays):
            ours[:] = theirs

    def resume(self, length: int) -> int:
        """Get ready for the token after the first `length`, or after fewer. Returns how many."""
        length = self.states.resume(length)
        return length if self._holds_window(length) else self.states.resume(0)

    def _holds_window(self, length: int) -> bool:
        """Whether it still holds all that the token after the first `length` attends to."""
        return all(
            max(0, length + 1 - window) >= self._furthest - ring for window, ring in self._windows
        )

    def reserve(self, start: int, stop: int) -> None:
        """Make room for the positions that are about to be written."""
        self._furthest = max(stop, self._furthest if start else 0)
        if stop <= self.capacity:
            return
        wanted = max(stop, self.capacity * 3 // 2, self._goal)
        # Arrays grow one by one, to spare memory. If that is interrupted, the next call must finish
        # it.
        self.capacity = 0
        self._goal = wanted + -wanted % GRANULE
        for index, shape in enumerate(self._shapes(self._goal)):
            old = self.arrays[index]
            if old.shape != shape:
                new = self._allocate(shape)
                new[:, : old.shape[1]] = old
                self.arrays[index] = new
            self.addresses[index] = self.arrays[index].ctypes.data
        self.capacity = self._goal
