"""The IQ1, IQ2 and IQ3 types, in which a few weights together are one entry of a grid.

In IQ2 and IQ3 an entry has sizes, and each weight gets a sign. In IQ1 it has -1, 0 and 1, and is
shifted up or down by an eighth. The grids themselves are the gguf package's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import Any, ClassVar

import numpy as np

from .layout import Array, Blocks, Bytes
from .rules import clip, columns, lowest, total

Place = tuple[int, int]  # the first bit within a block, and the number of bits
SIGNED = 8  # weights whose signs are stored together
SEARCHED = 1 << 10  # runs that NumPy compares with all entries at once


@dataclass(frozen=True, eq=False)
class Lattice:
    """weight = d * unit * (2 * scale + 1) * code. In `Blocks`, d has the unit in it."""

    block: ClassVar[int] = 256
    has_exponents: ClassVar[bool] = False
    scale_step: ClassVar[int] = 2

    name: str
    size: int  # bytes in a block
    entry_size: int  # weights
    group: int  # weights that share a scale
    unit: float
    entry: Callable[[int], list[Place]]  # the index of the nth, low bits first
    # Of the nth eight weights. With 7 bits, the eighth makes their parity even. In IQ1, one bit
    # says that they are shifted down.
    signs: Callable[[int], Place]
    scale: Callable[[int], Place]  # of the nth group
    d: tuple[Place, ...] = ((0, 16),)  # a float16

    def __str__(self) -> str:
        return self.name

    @property
    def is_shifted(self) -> bool:
        return self.signs(0)[1] == 1

    @property
    def has_parity(self) -> bool:
        return self.signs(0)[1] == SIGNED - 1

    @property
    def span(self) -> int:
        """The weights whose codes depend on each other."""
        if self.is_shifted:
            return self.group if self.signs(0) == self.signs(1) else SIGNED
        return SIGNED if self.has_parity else self.entry_size

    @property
    def greatest_scale(self) -> int:
        return (2 << self.scale(0)[1]) - 1

    @cached_property
    def entries(self) -> Array:
        """[entry, weight]. Those of IQ1 are in eighths."""
        import gguf

        kind = getattr(gguf.quants, self.name.upper())
        kind.init_grid()
        table: Array = kind.grid.reshape(kind.grid_shape).astype(np.int8)
        return table * 8 if self.is_shifted else table

    def as_stored(self, d: Array) -> Array:
        stored: Array = (d / self.unit).astype(np.float16).astype(np.float32) * self.unit
        return stored

    def nearest_scales(self, x: Array) -> Array:
        return clip(2 * np.rint((x - 1) / 2) + 1, 1, self.greatest_scale)

    def nearest(self, x: Array, w: Array) -> Array:
        """The codes with the least weighted error, for whole spans. It can be traced."""
        starts = range(0, x.shape[-1], self.span)
        spans = [(..., slice(start, start + self.span)) for start in starts]
        if self.is_shifted:
            up = nearest_entries(x - 1, w, self) + 1
            down = nearest_entries(x + 1, w, self) - 1
            gains = w * (up - down) * (x + x - up - down)
            parts = [np.where(total(gains[span]) > 0, up[span], down[span]) for span in spans]
            return np.concatenate(parts, axis=-1)
        signs = np.copysign(1.0, x)
        if self.has_parity:
            harms = w * abs(x)
            parts = [_made_even(signs[span], harms[span]) for span in spans]
            signs = np.concatenate(parts, axis=-1)
        codes: Array = nearest_entries(x * signs, w, self) * signs
        return codes

    @cached_property
    def _bits(self) -> dict[str, Array]:
        """For each field, where its numbers have their bits: [number, bit]."""
        places = {
            "d": [list(self.d)],
            "entries": [self.entry(n) for n in range(self.block // self.entry_size)],
            "signs": [[self.signs(n)] for n in range(self.block // SIGNED)],
            "scales": [[self.scale(n)] for n in range(self.block // self.group)],
        }
        return {name: np.array([*map(_spelt_out, numbers)]) for name, numbers in places.items()}

    def _keys(self, entries: Array) -> Array:
        """A small number that tells each entry from the others."""
        levels = np.unique(self.entries)
        digits = np.zeros(256, np.int16)
        digits[levels] = range(len(levels))
        keys: Array = digits.take(entries) @ len(levels) ** np.arange(
            self.entry_size, dtype=np.int16
        )
        return keys

    @cached_property
    def _by_key(self) -> Array:
        keys = self._keys(self.entries)
        numbers = np.zeros(keys.max() + 1, np.uint16)
        numbers[keys] = range(len(keys))
        return numbers

    def unpack(self, data: Bytes) -> Blocks:
        bits = np.unpackbits(data.reshape(-1, self.size), axis=1, bitorder="little")
        found = {
            name: bits.take(places, 1) @ (1 << np.arange(places.shape[1], dtype=np.uint16))
            for name, places in self._bits.items()
        }
        codes = self.entries.take(found["entries"], 0).reshape(-1, SIGNED)
        signs = found["signs"].astype(np.uint8).reshape(-1, 1)
        if self.has_parity:
            signs |= np.bitwise_count(signs) << 7
        if self.is_shifted:
            codes += 1 - 2 * signs.view(np.int8)
        else:
            codes *= 1 - 2 * np.unpackbits(signs, axis=1, bitorder="little").view(np.int8)
        d = found["d"].view(np.float16).astype(np.float32)[..., None] * self.unit
        scales = (2 * found["scales"] + 1).astype(np.int8)[..., None]
        return Blocks(codes.reshape(*scales.shape[:2], self.group), d, scales=scales)

    def pack(self, blocks: Blocks) -> Bytes:
        assert blocks.scales is not None
        codes = blocks.codes.astype(np.int8).reshape(-1, SIGNED)
        if self.is_shifted:
            signs = (codes[:, 0] % 8 != 1).view(np.uint8)
            entries = (codes + 1) // 8 * 8
        else:
            signs = np.packbits(codes < 0, bitorder="little")
            entries = abs(codes)
        numbers = {
            "d": (blocks.d / self.unit).astype(np.float16).view(np.uint16),
            "entries": self._by_key.take(
                self._keys(entries.reshape(-1, self.entry_size)), mode="clip"
            ),
            "signs": signs,
            "scales": blocks.scales.astype(np.uint8) // 2,
        }
        bits = np.zeros((8 * self.size, len(blocks.codes)), np.uint8)
        for name, places in self._bits.items():
            by_number = numbers[name].reshape(-1, len(places)).T.copy()
            for bit, place in enumerate(places.T):
                bits[place] = by_number >> bit & 1
        return np.packbits(bits.T.ravel(), bitorder="little").reshape(-1, self.size)


def _spelt_out(places: list[Place]) -> list[int]:
    return [first + bit for first, count in places for bit in range(count)]


def _made_even(signs: Array, harms: Array) -> Array:
    """If an odd number is negative, one takes the wrong sign: the first that it harms least."""
    parity, *others = columns(signs)
    for sign in others:
        parity = parity * sign
    least = lowest(harms)
    even = []
    for sign, harm in zip(columns(signs), columns(harms)):
        turn = np.where(harm > least, 1.0, parity)
        even.append(sign * turn)
        parity = parity * turn
    return np.concatenate(even, axis=-1)


@singledispatch
def nearest_entries(x: Any, w: Any, lattice: Lattice) -> Any:
    """For each run of weights, the entry with the least weighted error.

    `kernels.lattices` registers its own.
    """
    entries = lattice.entries.astype(np.float32)
    terms = np.concatenate([entries * entries, -2 * entries], axis=1).T
    runs = [np.broadcast_to(each, x.shape).reshape(-1, lattice.entry_size) for each in (w, w * x)]
    factors = np.concatenate(runs, axis=1, dtype=np.float32)
    parts = np.split(factors, range(SEARCHED, len(factors), SEARCHED))
    numbers = np.concatenate([(part @ terms).argmin(axis=1) for part in parts])
    return entries[numbers].reshape(x.shape)


def _at(byte: int, bit: int = 0) -> int:
    return 8 * byte + bit


LATTICES = [
    Lattice(
        "iq1_s", 50, 8, 32, 1 / 8,
        entry=lambda n: [(_at(2 + n), 8), (_at(34 + n // 4 * 2, n % 4 * 3), 3)],
        signs=lambda n: (_at(34 + n // 4 * 2, 15), 1),
        scale=lambda n: (_at(34 + n * 2, 12), 3),
    ),
    Lattice(
        "iq1_m", 56, 8, 16, 1 / 8,
        entry=lambda n: [(_at(n), 8), (_at(32, 4 * n), 3)],
        signs=lambda n: (_at(32, 4 * n + 3), 1),
        scale=lambda n: (_at(48 + n // 4 * 2, n % 4 * 3), 3),
        d=tuple((_at(48 + 2 * n, 12), 4) for n in range(4)),
    ),
    Lattice(
        "iq2_xxs", 66, 8, 32, 1 / 8,
        entry=lambda n: [(_at(2 + n // 4 * 8 + n % 4), 8)],
        signs=lambda n: (_at(6 + n // 4 * 8, n % 4 * 7), 7),
        scale=lambda n: (_at(6 + n * 8, 28), 4),
    ),
    Lattice(
        "iq2_xs", 74, 8, 16, 1 / 8,
        entry=lambda n: [(_at(2 + 2 * n), 9)],
        signs=lambda n: (_at(2 + 2 * n, 9), 7),
        scale=lambda n: (_at(66, 4 * n), 4),
    ),
    Lattice(
        "iq2_s", 82, 8, 16, 1 / 8,
        entry=lambda n: [(_at(2 + n), 8), (_at(66, 2 * n), 2)],
        signs=lambda n: (_at(34 + n), 8),
        scale=lambda n: (_at(74, 4 * n), 4),
    ),
    Lattice(
        "iq3_xxs", 98, 4, 32, 1 / 4,
        entry=lambda n: [(_at(2 + n), 8)],
        signs=lambda n: (_at(66 + n // 4 * 4, n % 4 * 7), 7),
        scale=lambda n: (_at(66 + n * 4, 28), 4),
    ),
    Lattice(
        "iq3_s", 110, 4, 32, 1.0,
        entry=lambda n: [(_at(2 + n), 8), (_at(66, n), 1)],
        signs=lambda n: (_at(74 + n), 8),
        scale=lambda n: (_at(106, 4 * n), 4),
    ),
]  # fmt: skip
