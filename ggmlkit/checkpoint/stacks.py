"""Tensors from the rows of others: experts stacked or apart, matrices fused or split.

Nothing is read or copied.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from ..quant import F32, Array, Bytes
from .sources import Computed, Joined, Planes, Source, Window
from .tensor import Tensor
from .views import TRANSPOSED, View


def _window(source: Source, rows: range) -> Source:
    """Where it can, the window keeps to the sources that kernels read in place."""
    if isinstance(source, Planes):
        areas = {name: _window(area, rows) for name, area in source.areas.items()}
        return Planes(areas, len(rows), source.blocks_per_row)
    if isinstance(source, Joined) and source.axis == 0:
        first = 0
        for part in source.parts:
            if first <= rows[0] and rows[-1] < first + part.count:
                return _window(part, range(rows.start - first, rows.stop - first, rows.step))
            first += part.count
    if len(rows) == source.count:
        return source
    return Window(source, rows.start, len(rows), slice(None), rows.step)


def rows_of(tensor: Tensor, rows: range) -> Tensor:
    return Tensor(
        (len(rows), tensor.width), tensor.storage, _window(tensor.source, rows), tensor.source_name
    )


def columns_of(matrix: Tensor, columns: slice) -> Tensor:
    """Of a matrix that is not quantised."""

    def rows(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(
            matrix.raw(start, stop).view(f"<u{matrix.storage.size}")[:, columns]
        ).view(np.uint8)

    shape = (matrix.shape[0], len(range(matrix.width)[columns]))
    return Tensor(shape, matrix.storage, Computed(shape[0], rows), matrix.source_name)


def matrix_of(stack: Tensor, index: int) -> Tensor:
    return rows_of(stack, range(index * stack.shape[1], (index + 1) * stack.shape[1]))


def unstack(stack: Tensor) -> list[Tensor]:
    return [matrix_of(stack, index) for index in range(stack.shape[0])]


def as_floats(tensor: Tensor) -> Tensor:
    source = Computed(tensor.source.count, lambda start, stop: F32.encode(tensor.rows(start, stop)))
    return Tensor(tensor.shape, F32, source, tensor.source_name)


def _of_one_type(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    if len({part.storage for part in parts}) == 1:
        return parts
    return [as_floats(part) for part in parts]


def fused(parts: Sequence[Tensor]) -> Tensor:
    """One matrix with the rows of each part in turn."""
    return Tensor.join(_of_one_type(parts), 0)


def stack(matrices: Sequence[Tensor]) -> Tensor:
    stored = None
    if matrices[0].file_bytes:
        stored = sum(matrix.file_bytes or matrix.nbytes for matrix in matrices)
    return replace(fused(matrices), shape=(len(matrices), *matrices[0].shape), file_bytes=stored)


def transposed_stack(matrices: Tensor) -> Tensor:
    return stack([TRANSPOSED.apply(matrix) for matrix in unstack(matrices)])


def interleaved(even: Tensor, odd: Tensor) -> Tensor:
    """One matrix whose rows come from two by turns."""
    even, odd = _of_one_type([even, odd])

    def rows(start: int, stop: int) -> Bytes:
        pairs = np.stack([part.raw(start // 2, (stop + 1) // 2) for part in (even, odd)], axis=1)
        return pairs.reshape(2 * len(pairs), -1)[start % 2 :][: stop - start]

    count = 2 * even.source.count
    return Tensor((count, even.width), even.storage, Computed(count, rows), even.source_name)


@dataclass(eq=False)
class _Rewrapped(Source):
    """The same bytes in rows of another length."""

    original: Tensor
    row_bytes: int
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        old = self.original.storage.bytes_for(self.original.width)
        first, skipped = divmod(start * self.row_bytes, old)
        data = self.original.raw(first, -(-stop * self.row_bytes // old)).reshape(-1)
        return data[skipped:][: (stop - start) * self.row_bytes].reshape(stop - start, -1)


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if shape[-1] == tensor.width:
        return replace(tensor, shape=shape)
    source = _Rewrapped(tensor, tensor.storage.bytes_for(shape[-1]), math.prod(shape[:-1]))
    return replace(tensor, shape=shape, source=source)


@lru_cache(maxsize=2)
def _all_rows(source: Source) -> Bytes:
    return source.rows(0, source.count)


def _held_rows(source: Source, start: int, stop: int) -> Bytes:
    return _all_rows(source)[start:stop]


def held(matrix: Tensor) -> Tensor:
    """For a matrix that is computed, and read many times over.

    Only the last two such stay in memory.
    """
    return replace(matrix, source=Computed(matrix.source.count, partial(_held_rows, matrix.source)))


TURNED_MATRICES = View(transposed_stack, transposed_stack, turns_matrices=True)


def rearranged(
    parts: Sequence[Tensor], shape: tuple[int, ...], function: Callable[..., Array]
) -> Tensor:
    """What a function makes of the whole arrays of some small tensors."""

    def rows(start: int, stop: int) -> Bytes:
        values = function(*(part.numpy() for part in parts))
        return F32.encode(values.reshape(-1, shape[-1])[start:stop])

    return Tensor(shape, F32, Computed(math.prod(shape[:-1]), rows), parts[0].source_name)
