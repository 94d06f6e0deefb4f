"""Types whose codes are not fields of bits: grids, signs, small floats and digits in base 3.

A block is expanded to signed bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...quant.codebook import Fp4
from ...quant.lattices import LATTICES, SIGNED, Lattice, Place
from ...quant.nvfp4 import NVFP4_GROUP, NVFP4_GROUPS, nvfp4_scales
from ..compiler.isa import InstructionSet
from ..compiler.vectors import F32, I8, I16, I32, I64, Value, constant_bytes, join, zeros

BLOCK = 256


class Expansion(NamedTuple):
    group: int
    codes: Callable[[InstructionSet, Value], Value]  # from a block's address, its signed bytes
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


def _are_clear(data: Value) -> Value:
    """A lane for each bit of some bytes."""
    bits = range(8 * data.lanes)
    return (data.pick(bit // 8 for bit in bits) & [1 << bit % 8 for bit in bits]).equals(0)


def _lattice_codes(lattice: Lattice, isa: InstructionSet, block: Value) -> Value:
    size = lattice.entry_size
    table = constant_bytes(block, lattice.name, lattice.entries.tobytes())
    indices = (_number(block, *lattice.entry(n)) for n in range(BLOCK // size))
    element = I64 if size == 8 else I32
    entries = join([(table + index * size).load(element) for index in indices]).view(I8)
    places = dict.fromkeys(lattice.signs(n) for n in range(BLOCK // SIGNED))
    signs = join([_number(block, place).to(I8) for place in places])
    if lattice.is_shifted:
        shifts = 1 - signs - signs
        return entries + shifts.pick(weight // lattice.span for weight in range(BLOCK))
    if lattice.has_parity:
        signs |= signs.apply("ctpop") << 7
    return _are_clear(signs).select(entries, 0 - entries)


def _lattice_scales(lattice: Lattice, isa: InstructionSet, block: Value) -> Value:
    groups = range(BLOCK // lattice.group)
    scales = join([_number(block, lattice.scale(n)).to(I32) for n in groups])
    d = isa.widen(_number(block, *lattice.d).to(I16))
    return (scales * 2 + 1).to(F32) * (d * lattice.unit)


def _tq1_codes(isa: InstructionSet, block: Value) -> Value:
    """A byte is a fraction in base 3.

    A power of 3 shifts its first digits out, and times 3 lifts the next.
    """
    digits = []
    for offset, size, count in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        fractions = (block + offset).load(I8, size).to(I16, signed=False)
        digits += [((fractions * 3**digit & 255) * 3 >> 8).to(I8) for digit in range(count)]
    return join(digits) - 1


def _tq2_codes(isa: InstructionSet, block: Value) -> Value:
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


def _q1_codes(isa: InstructionSet, block: Value) -> Value:
    ones = zeros(block, I8, 128) + 1
    return _are_clear((block + 2).load(I8, 16)).select(0 - ones, ones)


def _q2_codes(isa: InstructionSet, block: Value) -> Value:
    weights = range(64)
    data = (block + 2).load(I8, 16).pick(weight // 4 for weight in weights)
    low, high = ((data & [bit << weight % 4 * 2 for weight in weights]).equals(0) for bit in (1, 2))
    return low.select(data.like(-1), 0) + high.select(data.like(0), 2)


def _nvfp4_codes(isa: InstructionSet, block: Value) -> Value:
    data = (block + NVFP4_GROUPS).load(I8, 32)
    low, high = (isa.look_up(nibbles, Fp4().values) for nibbles in (data & 15, data >> 4))
    return low.pick((n // 16 * 8 + n % 8 + n % 16 // 8 * 32 for n in range(64)), high)


def _nvfp4_scales(isa: InstructionSet, block: Value) -> Value:
    table = constant_bytes(block, "nvfp4", nvfp4_scales().tobytes())
    numbers = [_number(block, (8 * group, 8)) for group in range(NVFP4_GROUPS)]
    return join([(table + 4 * number).load(F32) for number in numbers])


EXPANSIONS = {
    "q1_0": Expansion(128, _q1_codes, partial(_one_scale, 0)),
    "q2_0": Expansion(64, _q2_codes, partial(_one_scale, 0)),
    "nvfp4": Expansion(NVFP4_GROUP, _nvfp4_codes, _nvfp4_scales),
    **{
        each.name: Expansion(
            each.group, partial(_lattice_codes, each), partial(_lattice_scales, each)
        )
        for each in LATTICES
    },
    "tq1_0": Expansion(BLOCK, _tq1_codes, partial(_one_scale, 52)),
    "tq2_0": Expansion(BLOCK, _tq2_codes, partial(_one_scale, 64)),
}
