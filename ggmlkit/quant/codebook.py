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
    """Sixteen signed bytes in rising order.

    Its functions keep to what a rule may do, so they can be traced.
    """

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
        low = look_up(below, self.values)
        high = look_up(below, (*self.values[1:], 0))
        nearest: Array = np.where(x + x > low + high, high, low)
        return nearest


@dataclass(frozen=True)
class Fp4(Codebook):
    """Twice the values of a float with a sign, two bits of exponent and one of fraction."""

    values: tuple[int, ...] = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

    def index(self, values: Array) -> Array:
        size = abs(values)
        unsigned = np.where(size > 8, 7.0, np.where(size > 4, size / 2 + 2, size))
        return np.where(size > values, unsigned + 8, unsigned)

    def nearest(self, x: Array) -> Array:
        size = abs(x)
        even = np.minimum(2 * np.rint(size / 2), 8.0)
        nearest: Array = np.copysign(
            np.where(size > 10, 12.0, np.where(size > 4, even, np.rint(size))), x
        )
        return nearest
