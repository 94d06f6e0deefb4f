"""Rows of floats plus a low-rank product, in one pass: most of an adapter's merging."""

from itertools import product

import numpy as np

from ...quant import Bytes, Floats, StorageType
from ..compiler.control import loop, sweep
from ..compiler.isa import InstructionSet
from ..compiler.routines import kernel, words
from ..compiler.vectors import F32, Value, Variable
from .unpacking import FLOAT_TYPES, load_floats

COLUMNS = 16  # the width must be a multiple of this
ROWS_AT_ONCE = 3  # with four vectors of each, the sums fit in the sixteen registers of AVX2


def suits(storage: StorageType, width: int) -> bool:
    return storage.name in FLOAT_TYPES and width % COLUMNS == 0


def plus_product(stored: Bytes, storage: StorageType, up: Floats, down: Floats) -> Floats:
    out = np.empty((len(up), down.shape[1]), np.float32)
    arrays = [np.ascontiguousarray(array) for array in (out, stored, up, down)]
    addresses = (array.ctypes.data for array in arrays)
    kernel(add_product, storage.name)(words(*addresses, len(up), *down.shape))
    return out


def add_product(
    isa: InstructionSet, source: str, out: Value, stored: Value, up: Value, down: Value,
    rows: Value, rank: Value, width: Value,
) -> None:  # fmt: skip
    size = 4 if source == "f32" else 2
    for row, height in sweep(rows, (ROWS_AT_ONCE, 1)):
        for column, breadth in sweep(width, (4 * isa.lanes, isa.lanes)):
            sums = {}
            for n, offset in product(range(height), range(0, breadth, isa.lanes)):
                place = (row + n) * width + column + offset
                (stored + (place + width * height) * size).prefetch()
                sums[n, offset] = (
                    place,
                    Variable(load_floats(isa, source, stored + place * size, isa.lanes)),
                )
            for step in loop(rank):
                for (n, offset), (_, total) in sums.items():
                    shared = (down + (step * width + column + offset) * 4).load(F32, isa.lanes)
                    total.add_product(shared, (up + ((row + n) * rank + step) * 4).load(F32))
            for place, total in sums.values():
                (out + place * 4).store(total.value)
