"""A weight matrix as rectangles that kernels can read in place, however its file arranged it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..kernels.unpacking import Weights
from ..quant import Array, Bytes
from ..registry import Tensor
from ..registry.files import prefer_huge_pages
from ..registry.sources import Joined, Planes, Reordered, Source


class Patch(NamedTuple):
    weights: Weights
    planes: list[Bytes]  # each [rows, bytes]; copies only where the file has no such rows
    row: int
    column: int
    width: int
    places: Array  # the output that each stored row of the matrix computes; empty if they are in order


def patches(tensor: Tensor) -> list[Patch]:
    source, places = tensor.source, np.empty(0, np.int64)
    if isinstance(source, Reordered):
        places, source = np.argsort(source.order).astype(np.int64), source.original

    def walk(source: Source, row: int, column: int, width: int) -> Iterator[Patch]:
        if isinstance(source, Joined):
            for part, length in zip(source.parts, source.lengths):
                yield from walk(part, row, column, length if source.axis else width)
                row, column = (row, column + length) if source.axis else (row + length, column)
        else:
            planes = list(source.areas.values()) if isinstance(source, Planes) else [source]
            weights = Weights(tensor.storage, planar=len(planes) > 1)
            arrays = [plane.rows(0, source.count) for plane in planes]
            prefer_huge_pages(arrays[0])
            yield Patch(weights, arrays, row, column, width, places)

    return [patch for patch in walk(source, 0, 0, tensor.width) if patch.planes[0].size]
