"""Types whose codes are not fields of bits: grids, and digits in base 3.

A block is expanded to signed bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...quant.grids import GRIDS, Grid, Place, entries
from ..compiler.isa import InstructionSet
from ..compiler.vectors import F32, I8, I16, I32, I64, Value, constant_bytes, join

BLOCK = 256


class Expansion(NamedTuple):
    group: int
    codes: Callable[[Value], Value]  # from a block's address, its 256 signed bytes
    scales: Callable[[InstructionSet, Value], Value]  # and one float for each group


def _number(block: Value, *places: Place) -> Value:
    """One number from its pieces, low bits first."""
    number = block.like(0)
    low = 0
    for bit, width in places:
        stored = (block + bit // 8).load(I8 if bit % 8 + width <= 8 else I16).to(I64, signed=False)
        number |= (stored >> bit % 8 & (1 << width) - 1) << low
        low += width
    return number


def _grid_codes(name: str, grid: Grid, block: Value) -> Value:
    table = constant_bytes(block, name, entries(name).tobytes())
    element = I64 if grid.entry_size == 8 else I32
    indices = (_number(block, *grid.entry(n)) for n in range(BLOCK // grid.entry_size))
    magnitudes = join([(table + index * grid.entry_size).load(element) for index in indices]).view(
        I8
    )
    signs = join([_number(block, grid.signs(n)).to(I8) for n in range(BLOCK // 8)])
    if grid.signs(0)[1] == 7:
        signs |= signs.apply("ctpop") << 7
    bits = signs.pick(weight // 8 for weight in range(BLOCK)) & [
        1 << weight % 8 for weight in range(BLOCK)
    ]
    return bits.equals(0).select(magnitudes, 0 - magnitudes)


def _grid_scales(grid: Grid, isa: InstructionSet, block: Value) -> Value:
    scales = join([_number(block, (grid.scale(n), 4)).to(I32) for n in range(BLOCK // grid.group)])
    return (scales * 2 + 1).to(F32) * (isa.widen(block.load(I16)) * grid.unit)


def _tq1_codes(block: Value) -> Value:
    """A byte is a fraction in base 3.

    A power of 3 shifts its first digits out, and times 3 lifts the next.
    """
    digits = []
    for offset, size, count in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        fractions = (block + offset).load(I8, size).to(I16, signed=False)
        digits += [((fractions * 3**digit & 255) * 3 >> 8).to(I8) for digit in range(count)]
    return join(digits) - 1


def _tq2_codes(block: Value) -> Value:
    return (
        join(
            [
                (block + offset).load(I8, 32) >> shift & 3
                for offset in (0, 32)
                for shift in (0, 2, 4, 6)
            ]
        )
        - 1
    )


def _one_scale(offset: int, isa: InstructionSet, block: Value) -> Value:
    return isa.widen((block + offset).load(I16)).splat(1)


EXPANSIONS = {
    **{
        name: Expansion(grid.group, partial(_grid_codes, name, grid), partial(_grid_scales, grid))
        for name, grid in GRIDS.items()
    },
    "tq1_0": Expansion(BLOCK, _tq1_codes, partial(_one_scale, 52)),
    "tq2_0": Expansion(BLOCK, _tq2_codes, partial(_one_scale, 64)),
}
