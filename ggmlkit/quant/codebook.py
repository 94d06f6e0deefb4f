"""Codes that stand for unevenly spaced values."""

from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@singledispatch
def look_up(index: Any, table: tuple[int, ...]) -> Any:
    """`kernels.tracing` registers its own."""
    return np.array(table, np.float32).take(index.astype(np.intp), mode="clip")


@dataclass(frozen=True)
class Codebook:
    """Sixteen signed bytes in rising order. Its functions keep to what a rule may do, so they can be traced."""

    values: tuple[int, ...]

    @cached_property
    def _cubic(self) -> list[float]:
        fitted = np.polyfit(self.values, range(len(self.values)), 3)
        return [float(np.float32(f"{coefficient:.4g}")) for coefficient in fitted]

    def _place(self, x: Array) -> Array:
        """Where a value lies among the indices, to well within half of one."""
        a, b, c, d = self._cubic
        place: Array = ((x * a + b) * x + c) * x + d
        return place

    def index(self, values: Array) -> Array:
        indices: Array = np.rint(self._place(values))
        return indices

    def nearest(self, x: Array) -> Array:
        place = self._place(np.minimum(np.maximum(x, self.values[0]), self.values[-1]))
        below = np.minimum(np.trunc(np.maximum(place, 0.0)), len(self.values) - 2)
        low, high = look_up(below, self.values), look_up(below, (*self.values[1:], 0))
        nearest: Array = np.where(x + x > low + high, high, low)
        return nearest
