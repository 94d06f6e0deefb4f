"""The IQ2 and IQ3 types, in which a few weights together are one entry of a grid, with a sign for
each.

A place is (bit, width) within a block. The grids themselves are the gguf package's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .layout import Bytes

Place = tuple[int, int]


class Grid(NamedTuple):
    """weight = d * unit * (2 * scale + 1) * sign * entry, where d is the float16 that starts the
    block.
    """

    entry_size: int  # weights
    group: int  # weights that share a scale
    unit: float
    entry: Callable[[int], list[Place]]  # the index of the nth, low bits first
    # Of the nth eight weights. With 7 bits, the eighth makes their parity even.
    signs: Callable[[int], Place]
    scale: Callable[[int], int]  # the first of the nth group's four bits


def _at(byte: int, bit: int = 0) -> int:
    return 8 * byte + bit


GRIDS = {
    "iq2_xxs": Grid(
        8, 32, 1 / 8,
        entry=lambda n: [(_at(2 + n // 4 * 8 + n % 4), 8)],
        signs=lambda n: (_at(6 + n // 4 * 8, n % 4 * 7), 7),
        scale=lambda n: _at(6 + n * 8, 28),
    ),
    "iq2_xs": Grid(
        8, 16, 1 / 8,
        entry=lambda n: [(_at(2 + 2 * n), 9)],
        signs=lambda n: (_at(2 + 2 * n, 9), 7),
        scale=lambda n: _at(66, 4 * n),
    ),
    "iq2_s": Grid(
        8, 16, 1 / 8,
        entry=lambda n: [(_at(2 + n), 8), (_at(66, 2 * n), 2)],
        signs=lambda n: (_at(34 + n), 8),
        scale=lambda n: _at(74, 4 * n),
    ),
    "iq3_xxs": Grid(
        4, 32, 1 / 4,
        entry=lambda n: [(_at(2 + n), 8)],
        signs=lambda n: (_at(66 + n // 4 * 4, n % 4 * 7), 7),
        scale=lambda n: _at(66 + n * 4, 28),
    ),
    "iq3_s": Grid(
        4, 32, 1.0,
        entry=lambda n: [(_at(2 + n), 8), (_at(66, n), 1)],
        signs=lambda n: (_at(74 + n), 8),
        scale=lambda n: _at(106, 4 * n),
    ),
}  # fmt: skip


def entries(name: str) -> Bytes:
    """[entry, weight]. Those of IQ1 are signed."""
    import gguf

    kind = getattr(gguf.quants, name.upper())
    kind.init_grid()
    table: Bytes = kind.grid.reshape(kind.grid_shape).astype(np.int8).view(np.uint8)
    return table
