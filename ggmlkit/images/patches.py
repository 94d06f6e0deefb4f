"""A picture's patches, in an order that keeps those of each token together."""

from typing import NamedTuple

import numpy as np

from ..quant import Array, Floats


class Grid(NamedTuple):
    """Of tokens, each made from a square of `merge` by `merge` patches."""

    rows: int
    columns: int
    merge: int
    window: int | None = None  # the side of a square of tokens that see only each other

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def _windows(self) -> Array:
        """The number of each token's window."""
        side = self.window or max(self.rows, self.columns)
        row, column = np.divmod(np.arange(self.tokens), self.columns)
        numbers: Array = row // side * self.columns + column // side
        return numbers

    def order(self) -> Array:
        """The tokens, window by window."""
        return np.argsort(self._windows(), kind="stable")

    def places(self) -> tuple[Array, Array]:
        """The row and the column of each patch."""
        row, column = np.divmod(self.order()[:, None], self.columns)
        down, across = np.divmod(np.arange(self.merge**2), self.merge)
        return (row * self.merge + down).ravel(), (column * self.merge + across).ravel()

    def bounds(self) -> Floats:
        """For each patch, the first and the last of its window."""
        numbers = np.sort(self._windows()).repeat(self.merge**2)
        firsts = np.searchsorted(numbers, numbers, "left")
        lasts = np.searchsorted(numbers, numbers, "right") - 1
        return np.stack([firsts, lasts], axis=1).astype(np.float32)


def patches(pixels: Array, size: int, grid: Grid) -> Array:
    """From [height, width, colour] to a row for each patch, which has one colour after another."""
    down = grid.rows * grid.merge
    across = grid.columns * grid.merge
    whole = pixels[: down * size, : across * size]  # SmolVLM 2B has six pixels to spare
    squares = whole.reshape(down, size, across, size, 3).transpose(0, 2, 4, 1, 3)
    rows: Array = squares[grid.places()].reshape(-1, 3 * size * size)
    return rows


def stretched(table: Floats, rows: int, columns: int) -> Floats:
    """A square table [side, side, values], by bilinear interpolation from corner to corner."""

    def shares(length: int) -> Array:
        places = np.linspace(0, len(table) - 1, length)
        nearness = 1 - abs(places[:, None] - np.arange(len(table)))
        return np.maximum(nearness, 0).astype(np.float32)

    tall = np.tensordot(shares(rows), table, 1)
    whole: Floats = shares(columns) @ tall
    return whole
