"""The large products, which are most of a calibration.

BLAS is held to one thread, and the rows are dealt to threads of our own. Its own threads spin while
they wait for each other, and so crawl as soon as another process takes a core.
"""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from typing import TypeVar

import numpy as np

from ..host import can_compile
from ..quant import Array
from ..workers import Workers

# In multiply-adds:
WORTH_A_KERNEL = 1 << 21
WORTH_A_THREAD = 1 << 26
FEWEST_ROWS_FOR_PANELS = 96  # with fewer, filling them takes longer than int16 saves
BAND = 256  # rows of a symmetric result that are computed together

Part = TypeVar("Part")
Result = TypeVar("Result")


@cache
def _has_faster_kernels() -> bool:
    """Elsewhere BLAS is as fast, or on Apple's processors much faster."""
    if not can_compile():
        return False
    from ..jit.compiler.isa import host

    return host().pair_sum is not None


def _suits_kernels(work: int, *arrays: Array) -> bool:
    are_floats = all(array.dtype == np.float32 for array in arrays)
    return work >= WORTH_A_KERNEL and are_floats and _has_faster_kernels()


def each_of(work: Callable[[Part], Result], parts: Iterable[Part], threads: int) -> list[Result]:
    parts = list(parts)
    if min(threads, len(parts)) <= 1:
        return [*map(work, parts)]
    with Workers(min(threads, len(parts))) as pool:
        return [*pool.map(np.errstate(all="ignore")(work), parts)]


def shares(count: int, work: int, threads: int) -> list[slice]:
    """Of so many rows or columns, one for each thread that the work can keep busy."""
    parts = max(1, min(threads, count, work // WORTH_A_THREAD))
    return [slice(*ends) for ends in pairwise(n * count // parts for n in range(parts + 1))]


def _joined(parts: list[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def exact(left: Array, right: Array, threads: int = 1) -> Array:
    """left @ right, in float32."""
    work = len(left) * right.size
    multiply: Callable[[Array, Array], Array] = np.matmul
    if _suits_kernels(work, left, right):
        from ..jit.kernels.dense import float_product as multiply
    parts = shares(right.shape[1], work, threads)
    return _joined(each_of(lambda some: multiply(left, right[:, some]), parts, threads), axis=1)


class Factor:
    """The right side of products with so many rows in all. They may lose a ten-thousandth."""

    def __init__(self, right: Array, rows: int, threads: int = 1) -> None:
        self._size = right.size
        self._threads = threads
        if rows >= FEWEST_ROWS_FOR_PANELS and _suits_kernels(rows * right.size, right):
            from ..jit.kernels.dense import Int16Panels

            self.first_columns = Int16Panels(right).times
        else:
            self.first_columns = lambda left, columns=None: left @ right[:, :columns]

    def __call__(self, left: Array) -> Array:
        parts = shares(len(left), len(left) * self._size, self._threads)
        results = each_of(lambda rows: self.first_columns(left[rows]), parts, self._threads)
        return _joined(results, axis=0)


def near(left: Array, right: Array, threads: int = 1) -> Array:
    """left @ right, within a ten-thousandth."""
    return Factor(right, len(left), threads)(left)


def _bands(count: int) -> list[slice]:
    """The last come first, since they are the longest in a lower triangle."""
    return [slice(start, min(count, start + BAND)) for start in reversed(range(0, count, BAND))]


def add_near(total: Array, left: Array, right: Array, threads: int = 1) -> None:
    """total += left @ right"""
    factor = Factor(right, len(left))

    def add(rows: slice) -> None:
        total[rows] += factor(left[rows])

    each_of(add, _bands(len(total)), threads)


def add_lower_gram(total: Array, x: Array, threads: int = 1) -> None:
    """total += x' x, but only on and below the diagonal. `mirrored` gives the rest."""
    factor = Factor(x, len(total))

    def add(rows: slice) -> None:
        total[rows, : rows.stop] += factor.first_columns(x.T[rows], rows.stop)

    each_of(add, _bands(len(total)), threads)


def mirrored(lower: Array) -> Array:
    """In place."""
    for rows in _bands(len(lower)):
        own = np.tril(lower[rows, rows])
        lower[rows, rows] = own + np.tril(own, -1).T
        lower[rows, rows.stop :] = lower[rows.stop :, rows].T
    return lower
