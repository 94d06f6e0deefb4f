"""Where a tensor's bytes are.

Whatever the arrangement on disk, a source hands out rows of whole blocks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..quant import Array, Bytes
from .files import File


class Source:
    __slots__ = ()
    count: int  # rows
    divides_rows = False  # whether a part of a row costs only its share

    def span(self, row: int, start: int, stop: int) -> Bytes:
        """Some bytes of one row, as [1, stop - start]."""
        return self.rows(row, row + 1)[:, start:stop]

    def rows(self, start: int, stop: int) -> Bytes:
        """A [stop - start, bytes per row] array whose last axis is contiguous."""
        raise NotImplementedError

    def take(self, indices: Sequence[int]) -> Bytes:
        return np.concatenate([self.rows(index, index + 1) for index in indices])


@dataclass(eq=False, slots=True)
class Stored(Source):
    """Rows back to back in a file."""

    file: File
    offset: int
    count: int
    row_bytes: int
    divides_rows = True

    def rows(self, start: int, stop: int) -> Bytes:
        data = self.file.array(
            self.offset + start * self.row_bytes, (stop - start) * self.row_bytes
        )
        return data.reshape(stop - start, self.row_bytes)

    def take(self, indices: Sequence[int]) -> Bytes:
        if not self.file.is_one_mapping:
            return Source.take(self, indices)
        return self.rows(0, self.count).take(indices, axis=0)


@dataclass(eq=False)
class Computed(Source):
    """Rows made on demand."""

    count: int
    compute: Callable[[int, int], Bytes]

    def rows(self, start: int, stop: int) -> Bytes:
        return self.compute(start, stop)


@dataclass(eq=False)
class Window(Source):
    """Some rows of another source, and some bytes of each."""

    whole: Source
    first: int
    count: int
    columns: slice
    step: int = 1  # from row to row

    def rows(self, start: int, stop: int) -> Bytes:
        first = self.first + start * self.step
        last = self.first + (stop - 1) * self.step
        return self.whole.rows(first, max(first, last + 1))[:: self.step, self.columns]


@dataclass(eq=False)
class Planes(Source):
    """Blocks whose areas (scales, codes) are stored apart, each as a source of its own."""

    areas: Mapping[str, Source]  # in the order of the block
    count: int
    blocks_per_row: int

    def rows(self, start: int, stop: int) -> Bytes:
        areas = [area.rows(start, stop) for area in self.areas.values()]
        blocks = [area.reshape(stop - start, self.blocks_per_row, -1) for area in areas]
        return np.concatenate(blocks, axis=2).reshape(stop - start, -1)


@dataclass(eq=False)
class Joined(Source):
    """The parts of a matrix that was split by rows (axis 0) or columns (axis 1)."""

    parts: Sequence[Source]
    lengths: Sequence[int]  # of each part along the axis, in weights
    axis: int
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        if self.axis == 1:
            return np.concatenate([part.rows(start, stop) for part in self.parts], axis=1)
        pieces = []
        for part in self.parts:
            if start < part.count and stop > 0:
                pieces.append(part.rows(max(start, 0), min(stop, part.count)))
            start = start - part.count
            stop = stop - part.count
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


@dataclass(eq=False)
class Reordered(Source):
    """Row i is row `order[i]` of another source."""

    original: Source
    order: Array
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        wanted = self.order[start:stop]
        first = int(wanted.min())
        last = int(wanted.max())
        rows: Bytes = self.original.rows(first, last + 1)[wanted - first]
        return rows
