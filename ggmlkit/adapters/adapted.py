"""A matrix plus an adapter's low-rank changes, computed for the rows that are asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..quant import BF16, F16, F32, Array, Bytes, DecodedType, Floats, decoded_type
from ..registry import Tensor
from ..registry.sources import Source
from .changes import LowRank
from .places import UNCHANGED

CACHED_WEIGHTS = 1 << 16  # that are summed at a time, so that each step finds the last one's result in the cache


class Piece(NamedTuple):
    """Some rows that gain up @ down."""

    rows: Array  # ascending
    up: Floats  # with the scale in it
    down: Floats
    magnitudes: Array | None  # for each of these rows


def _floats(tensor: Tensor, start: int, stop: int) -> Floats:
    return tensor.rows(start, stop).astype(np.float32, copy=False)


@dataclass(eq=False)
class Adapted(Source):
    base: Tensor
    origins: Tensor  # for each row, the number of its change and its row in that
    changes: Sequence[LowRank]
    compiled: bool

    def __post_init__(self) -> None:
        self.count = self.base.source.count

    def tensor(self) -> Tensor:
        stored = self.base.storage
        original = (stored.stands_for if isinstance(stored, DecodedType) else None) or stored
        storage = decoded_type(f"{original.name}+lora", original.bits, original)
        return Tensor(self.base.shape, storage, self, self.base.source_name, self.base.file_bytes or self.base.nbytes)

    @property
    def has_magnitudes(self) -> bool:
        return any(change.magnitudes for change in self.changes)

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """Their rows count from `start`."""
        numbers, theirs = self.origins.rows(start, stop).T
        for number in np.unique(numbers[numbers != UNCHANGED]):
            change = self.changes[number]
            (height, rank), reached = change.up.shape[-2:], numbers == number
            for expert in np.unique(theirs[reached] // height).tolist():
                rows = np.flatnonzero(reached & (theirs // height == expert))
                first, last = int(theirs[rows].min()), int(theirs[rows].max())
                up = _floats(change.up, first, last + 1)[theirs[rows] - first] * np.float32(change.scale)
                lengths = change.magnitudes.numpy().ravel() if change.magnitudes and not change.of_columns else None
                down = _floats(change.down, expert * rank, (expert + 1) * rank)
                yield Piece(rows, up, down, None if lengths is None else lengths[theirs[rows]])

    def _base_rows(self, start: int, stop: int) -> Floats:
        """A new array. NumPy widens float16 at a tenth of the kernel's speed."""
        storage, values = self.base.storage, np.empty((stop - start, self.base.width), np.float32)
        if self.compiled and storage in (F16, BF16) and values.size % 16 == 0:
            from ..kernels import encoders

            data = np.ascontiguousarray(self.base.raw(start, stop))
            encoders.encode(values.view(np.uint8), F32, data, storage, values.size)
        else:
            values[:] = self.base.rows(start, stop)
        return values

    def _sum(self, start: int, stop: int) -> tuple[Floats, Floats]:
        """The base's rows plus the products, and what DoRA then multiplies each by."""
        values, gains = self._base_rows(start, stop), np.ones(stop - start, np.float32)
        step = max(1, CACHED_WEIGHTS // self.base.width)
        for rows, up, down, magnitudes in self.pieces(start, stop):
            for first in range(0, len(rows), step):
                some = rows[first : first + step]
                in_place = slice(some[0], some[-1] + 1) if some[-1] - some[0] < len(some) else some
                values[in_place] += up[first : first + step] @ down
            if magnitudes is not None:
                gains[rows] = magnitudes / np.linalg.norm(values[rows], axis=1)
        return values, gains

    def row_gains(self) -> Floats:
        return np.concatenate([self._sum(*tile)[1] for tile in self.base.tiles()])

    @cached_property
    def column_gains(self) -> Floats | None:
        magnitudes = next((change.magnitudes for change in self.changes if change.of_columns), None)
        if magnitudes is None:
            return None
        squares = sum(np.square(self._sum(*tile)[0], dtype=np.float64).sum(axis=0) for tile in self.base.tiles())
        gains: Floats = (magnitudes.numpy().ravel() / np.sqrt(squares)).astype(np.float32)
        return gains

    def rows(self, start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):
            values, gains = self._sum(start, stop)
            if self.has_magnitudes:
                values *= gains[:, None] if self.column_gains is None else self.column_gains
        return values.view(np.uint8)

    def factors(self) -> tuple[Floats, Floats]:
        """One pair, up and down, for all the changes: they lie side by side, with zeros for rows that they miss."""
        *stack, height, width = self.base.shape
        matrices = [list(self.pieces(first, first + height)) for first in range(0, self.count, height)]
        rank = max(sum(len(piece.down) for piece in pieces) for pieces in matrices)
        up, down = (
            np.zeros((len(matrices), height, rank), np.float32),
            np.zeros((len(matrices), rank, width), np.float32),
        )
        for index, pieces in enumerate(matrices):
            used = 0
            for piece in pieces:
                ranks = slice(used, used + len(piece.down))
                up[index, piece.rows, ranks], down[index, ranks], used = piece.up, piece.down, ranks.stop
        return up.reshape(*stack, height, rank), down.reshape(*stack, rank, width)
