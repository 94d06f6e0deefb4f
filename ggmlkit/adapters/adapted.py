"""A matrix plus an adapter's low-rank changes, computed for the rows that are asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.sources import Source
from ..quant import Array, Bytes, Floats, decoded_type
from .changes import LowRank
from .places import UNCHANGED


class Piece(NamedTuple):
    """Some rows that gain up @ down."""

    rows: Array  # ascending
    up: Floats  # with the scale in it
    down: Floats
    magnitudes: Array | None  # for each of these rows


def _piece(change: LowRank, expert: int, rows: Array, theirs: Array) -> Piece:
    first = int(theirs.min())
    rank = change.up.width
    up = change.up.rows(first, int(theirs.max()) + 1)[theirs - first] * change.scale
    down = change.down.rows(expert * rank, (expert + 1) * rank)
    magnitudes = None
    if change.magnitudes and not change.of_columns:
        magnitudes = change.magnitudes.numpy().ravel()[theirs]
    return Piece(
        rows, up.astype(np.float32, copy=False), down.astype(np.float32, copy=False), magnitudes
    )


@dataclass(eq=False)
class Adapted(Source):
    base: Tensor
    origins: Tensor  # for each row, the number of its change and its row in that
    changes: Sequence[LowRank]
    compiled: bool

    def __post_init__(self) -> None:
        self.count = self.base.source.count

    def tensor(self) -> Tensor:
        original = self.base.storage.original
        storage = decoded_type(f"{original.name}+lora", original.bits, original)
        return Tensor(
            self.base.shape,
            storage,
            self,
            self.base.source_name,
            self.base.file_bytes or self.base.nbytes,
        )

    @property
    def has_magnitudes(self) -> bool:
        return any(change.magnitudes for change in self.changes)

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """Their rows count from `start`."""
        numbers, theirs = self.origins.rows(start, stop).T
        for number in sorted(set(numbers.tolist()) - {UNCHANGED}):
            change = self.changes[number]
            reached = numbers == number
            experts = theirs // change.up.shape[-2]
            for expert in sorted(set(experts[reached].tolist())):
                rows = np.flatnonzero(reached & (experts == expert))
                yield _piece(change, expert, rows, theirs[rows])

    def _plus(self, stored: Bytes, piece: Piece) -> Floats:
        storage = self.base.storage
        if self.compiled:
            from ..jit.kernels import low_rank

            if low_rank.suits(storage, self.base.width):
                return low_rank.plus_product(stored, storage, piece.up, piece.down)
        return storage.decode(stored).astype(np.float32, copy=False) + piece.up @ piece.down

    def _sum(self, start: int, stop: int) -> tuple[Floats, Floats]:
        """The base's rows plus the products, and what DoRA then multiplies each by."""
        stored = self.base.raw(start, stop)
        pieces = list(self.pieces(start, stop))
        if pieces and len(pieces[0].rows) == stop - start:
            values = self._plus(stored, pieces[0])
        else:
            values = self.base.storage.decode(stored).astype(np.float32)
            for piece in pieces:
                values[piece.rows] = self._plus(stored[piece.rows], piece)
        gains = np.ones(stop - start, np.float32)
        for piece in pieces:
            if piece.magnitudes is not None:
                gains[piece.rows] = piece.magnitudes / np.linalg.norm(values[piece.rows], axis=1)
        return values, gains

    def row_gains(self) -> Floats:
        return np.concatenate([self._sum(*tile)[1] for tile in self.base.tiles()])

    @cached_property
    def column_gains(self) -> Floats | None:
        magnitudes = next((change.magnitudes for change in self.changes if change.of_columns), None)
        if magnitudes is None:
            return None
        squares = sum(
            np.square(self._sum(*tile)[0], dtype=np.float64).sum(axis=0)
            for tile in self.base.tiles()
        )
        gains: Floats = (magnitudes.numpy().ravel() / np.sqrt(squares)).astype(np.float32)
        return gains

    def rows(self, start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):
            values, gains = self._sum(start, stop)
            if self.has_magnitudes:
                values *= gains[:, None] if self.column_gains is None else self.column_gains
        return values.view(np.uint8)

    def factors(self) -> tuple[Floats, Floats]:
        """One pair, up and down, for all the changes: they lie side by side, with zeros for rows
        that they miss.
        """
        *stack, height, width = self.base.shape
        matrices = [
            list(self.pieces(first, first + height)) for first in range(0, self.count, height)
        ]
        rank = max(sum(len(piece.down) for piece in pieces) for pieces in matrices)
        up = np.zeros((len(matrices), height, rank), np.float32)
        down = np.zeros((len(matrices), rank, width), np.float32)
        for index, pieces in enumerate(matrices):
            used = 0
            for piece in pieces:
                ranks = slice(used, used + len(piece.down))
                up[index, piece.rows, ranks] = piece.up
                down[index, ranks] = piece.down
                used = ranks.stop
        return up.reshape(*stack, height, rank), down.reshape(*stack, rank, width)
