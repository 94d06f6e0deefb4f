"""A weight matrix as rectangles that kernels can read in place, however its file arranged it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.files import prefer_huge_pages
from ..checkpoint.sources import Joined, Planes, Reordered, Source
from ..checkpoint.stacks import unstack
from ..quant import Array, Bytes, StorageType
from .kernels.unpacking import Weights

_IN_ORDER = np.empty(0, np.int64)


class Patch(NamedTuple):
    weights: Weights
    planes: list[Bytes]  # each [rows, bytes]; copies only where the file has no such rows
    row: int
    column: int
    width: int
    row_order: (
        Array  # the output that each stored row of the matrix computes; empty if they are in order
    )


def patches(tensor: Tensor) -> list[Patch]:
    """Of a stack of experts, one for each."""
    if len(tensor.shape) == 3:
        return [
            _whole(matrix.storage, matrix.source, 0, 0, tensor.width, _IN_ORDER)
            for matrix in unstack(tensor)
        ]

    def walk(
        source: Source, row: int, column: int, width: int, row_order: Array
    ) -> Iterator[Patch]:
        if isinstance(source, Reordered) and not len(row_order):
            row_order = np.concatenate(
                [np.arange(row), row + np.argsort(source.order)], dtype=np.int64
            )
            yield from walk(source.original, row, column, width, row_order)
        elif isinstance(source, Joined):
            for part, length in zip(source.parts, source.lengths):
                yield from walk(part, row, column, length if source.axis else width, row_order)
                row, column = (row, column + length) if source.axis else (row + length, column)
        else:
            yield _whole(tensor.storage, source, row, column, width, row_order)

    return [
        patch
        for patch in walk(tensor.source, 0, 0, tensor.width, _IN_ORDER)
        if patch.planes[0].size
    ]


def _whole(
    storage: StorageType, source: Source, row: int, column: int, width: int, row_order: Array
) -> Patch:
    planes = list(source.areas.values()) if isinstance(source, Planes) else [source]
    arrays = [plane.rows(0, source.count) for plane in planes]
    prefer_huge_pages(arrays[0])
    return Patch(Weights(storage, planar=len(planes) > 1), arrays, row, column, width, row_order)
