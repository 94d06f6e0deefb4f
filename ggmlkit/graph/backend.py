"""What a backend is given, and the key/value cache that it keeps for each sequence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..quant import Array, Floats

SMALLEST_CACHE = 256


class Cache:
    """Arrays whose second axis grows with use. Each backend chooses their shapes."""

    def __init__(
        self, shapes: Callable[[int], list[tuple[int, ...]]], allocate: Callable[[tuple[int, ...]], Array]
    ) -> None:
        self._shapes, self._allocate = shapes, allocate
        self.capacity = self._goal = 0
        self.arrays = [allocate(shape) for shape in shapes(0)]
        self.addresses = np.zeros(len(self.arrays), np.int64)

    def reserve(self, positions: int) -> None:
        if positions <= self.capacity:
            return
        wanted = max(positions, self.capacity * 3 // 2, self._goal)
        # Arrays grow one by one, to spare memory. If that is interrupted, the next call must finish it.
        self.capacity, self._goal = 0, wanted + -wanted % SMALLEST_CACHE
        for index, shape in enumerate(self._shapes(self._goal)):
            old, new = self.arrays[index], self._allocate(shape)
            kept = min(old.shape[1], shape[1])
            new[:, :kept] = old[:, :kept]
            self.arrays[index], self.addresses[index] = new, new.ctypes.data
        self.capacity = self._goal


@dataclass(frozen=True)
class Batch:
    tokens: Sequence[int]
    previous: int | None  # the token before the batch
    position: int  # of its first token
    outputs: int  # how many of the last tokens need logits
    cache: Cache


class Backend(Protocol):
    name: str

    def new_cache(self) -> Cache: ...

    def run(self, batch: Batch) -> Floats:
        """Add the batch to its cache, which has room, and return logits [outputs, vocabulary]."""
