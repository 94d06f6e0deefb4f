"""The cache of keys and values. It is kept in panels, which the float tile of a product reads.

keys:   [head, slot // lanes, dimension, slot % lanes]
values: [head, dimension // lanes, slot, dimension % lanes]      where lanes is the width of a panel

A position's slot is the position itself, until a layer with a window has filled its ring and starts
again. Latent attention has no values but the start of each key.
"""

from dataclasses import dataclass
from itertools import product

from ..compiler.arrays import Lanes, Matrix, Vector
from ..compiler.control import as_long_as, ceil_div, loop, round_up, sweep
from ..compiler.isa import InstructionSet
from ..compiler.routines import call
from ..compiler.vectors import F32, I64, Value, Variable, zeros
from ..compiler.work import Work
from .tiles import tile_shape
from .unpacking import load_floats


def panel_lanes(isa: InstructionSet) -> int:
    return tile_shape(isa, int8=False)[0] * isa.lanes


def cache_shapes(
    heads: int, key_size: int, value_size: int, lanes: int, slots: int
) -> list[tuple[int, ...]]:
    keys = (heads, slots // lanes, key_size, lanes)
    values = (heads * ceil_div(value_size, lanes), slots, lanes)
    return [keys, values]


@dataclass(frozen=True)
class Panels:
    """Those of one head, of the sequence that a task is for."""

    work: Work
    element: str  # f32 or f16
    layer: Value
    head: Value
    slots: Value

    @property
    def lanes(self) -> int:
        return panel_lanes(self.work.isa)

    @property
    def _item(self) -> int:
        return 4 if self.element == "f32" else 2

    def _start(self, array: int, size: Value) -> Value:
        table = self.work.place(self.work.first).cache + 16 * self.layer
        start: Value = (table + 8 * array).load(I64)
        return start + self.head * self.slots * size * self._item

    def _keys(self, size: Value) -> Value:
        return self._start(0, size)

    def _values(self, size: Value) -> Value:
        return self._start(1, round_up(size, self.lanes))

    def _store(self, start: Value, index: Value, value: Value) -> None:
        stored = self.work.isa.narrow(value) if self.element == "f16" else value
        (start + index * self._item).store(stored)

    def store_key(self, position: Value, key: Vector) -> None:
        keys = self._keys(key.length)
        slot = position % self.slots
        column = slot // self.lanes * self.lanes * key.length + slot % self.lanes
        for dimension in loop(key.length):
            self._store(keys, column + dimension * self.lanes, key[dimension])

    def store_value(self, position: Value, value: Vector) -> None:
        values = self._values(value.length)
        lanes = self.lanes
        row = position % self.slots * lanes
        for n in self.work.across(value.length):
            panel = n.start // lanes * lanes * self.slots
            self._store(values, panel + row + n.start % lanes, value[n])

    def score(self, scores: Matrix, queries: Matrix, oldest: Value, tile: Value) -> None:
        """scores = queries . keys, a panel of positions at a time."""
        size = queries.width
        keys = self._keys(size)
        inputs = queries.address, queries.stride, queries.rows
        for start in loop(scores.width, self.lanes):
            panel = keys + (oldest + start) % self.slots * size * self._item
            out = scores.address + 4 * start
            call(tile, out, scores.stride, panel, *inputs, oldest.like(0), size)

    def weigh(self, mixed: Matrix, odds: Matrix, oldest: Value, length: Value, tile: Value) -> None:
        """mixed = odds . values, a panel of dimensions at a time.

        It goes in runs that stop where the ring does.
        """
        values = self._values(mixed.width)
        inputs = odds.address, odds.stride, odds.rows
        for start in loop(mixed.width, self.lanes):
            out = mixed.address + 4 * start
            done = Variable(length.like(0))
            with as_long_as(length, lambda: done.value < length):  # noqa: B023
                slot = (oldest + done.value) % self.slots
                run = (length - done.value).at_most(self.slots - slot)
                panel = values + (start * self.slots + slot * self.lanes) * self._item
                call(tile, out, mixed.stride, panel, *inputs, done.value, run)
                done.value += run

    def weigh_keys(
        self, mixed: Matrix, odds: Matrix, oldest: Value, length: Value, size: Value,
        key_size: Value,
    ) -> None:  # fmt: skip
        """mixed = odds . the first `size` dimensions of the keys.

        Those lie along the positions, so each sum is a vector whose lanes are added at the end.
        """
        isa = self.work.isa
        keys = self._keys(key_size)
        for row in loop(odds.rows):
            odds.row(row).between(length, odds.width).fill(isa, 0)
        for first_dimension, dimensions in sweep(size, (4, 1)):
            for first_row, rows in sweep(odds.rows, (4 if isa.registers > 16 else 2, 1)):
                pairs = product(range(rows), range(dimensions))
                sums = {pair: Variable(zeros(size, F32, isa.lanes)) for pair in pairs}
                for start in loop(length, isa.lanes):
                    slot = oldest + start  # a latent has no window, and so no ring
                    lines = slot // self.lanes * key_size + first_dimension
                    address = keys + (lines * self.lanes + slot % self.lanes) * self._item
                    places = [address + d * self.lanes * self._item for d in range(dimensions)]
                    values = [load_floats(isa, self.element, at, isa.lanes) for at in places]
                    weights = [odds[first_row + r, Lanes(start, isa.lanes)] for r in range(rows)]
                    for (r, d), total in sums.items():
                        total.add_product(weights[r], values[d])
                for (r, d), total in sums.items():
                    mixed[first_row + r, first_dimension + d] = total.value.sum()
