"""Types whose codes are not fields of bits: grids, signs, small floats and digits in base 3.

A block is expanded to signed bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...quant.codebook import Fp4
from ...quant.grids import GRIDS, Grid, Place, entries
from ...quant.newest import NVFP4_GROUP, NVFP4_GROUPS, nvfp4_scales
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


def _grid_codes(name: str, grid: Grid, isa: InstructionSet, block: Value) -> Value:
    table = constant_bytes(block, name, entries(name).tobytes())
    element = I64 if grid.entry_size == 8 else I32
    indices = (_number(block, *grid.entry(n)) for n in range(BLOCK // grid.entry_size))
    magnitudes = join([(table + index * grid.entry_size).load(element) for index in indices]).view(
        I8
    )
    signs = join([_number(block, grid.signs(n)).to(I8) for n in range(BLOCK // 8)])
    if grid.signs(0)[1] == 7:
        signs |= signs.apply("ctpop") << 7
    return _are_clear(signs).select(magnitudes, 0 - magnitudes)


def _grid_scales(grid: Grid, isa: InstructionSet, block: Value) -> Value:
    scales = join([_number(block, (grid.scale(n), 4)).to(I32) for n in range(BLOCK // grid.group)])
    return (scales * 2 + 1).to(F32) * (isa.widen(block.load(I16)) * grid.unit)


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


def _iq1_codes(block: Value, entries_at: list[list[Place]], shifts_at: list[Place]) -> Value:
    """A weight is an entry's -1, 0 or 1, shifted up or down by an eighth. Codes are in eighths."""
    table = constant_bytes(block, "iq1", (entries("iq1_s") << 3).tobytes())
    indices = [_number(block, *places) for places in entries_at]
    eighths = join([(table + index * 8).load(I64) for index in indices]).view(I8)
    are_down = join([_number(block, place).to(I8) for place in shifts_at])
    shifts = 1 - are_down - are_down
    return eighths + shifts.pick(weight * len(shifts_at) // BLOCK for weight in range(BLOCK))


def _iq1_scales(unit: Value, block: Value, scales_at: list[int]) -> Value:
    scales = join([_number(block, (bit, 3)).to(I32) for bit in scales_at])
    return (scales * 2 + 1).to(F32) * (unit * 0.125)


def _iq1_s_codes(isa: InstructionSet, block: Value) -> Value:
    """| d | 32 low bytes | for each group: four times 3 high bits, 3 of scale, 1 of shift |"""
    words = [8 * (34 + 2 * group) for group in range(8)]
    entries_at = [[(16 + 8 * n, 8), (words[n // 4] + n % 4 * 3, 3)] for n in range(32)]
    return _iq1_codes(block, entries_at, [(word + 15, 1) for word in words])


def _iq1_s_scales(isa: InstructionSet, block: Value) -> Value:
    scales_at = [8 * (34 + 2 * group) + 12 for group in range(8)]
    return _iq1_scales(isa.widen(block.load(I16)), block, scales_at)


def _iq1_m_codes(isa: InstructionSet, block: Value) -> Value:
    """| 32 low bytes | for each entry: 3 high bits, 1 of shift | 4 words of scales |"""
    nibbles = [256 + 4 * n for n in range(32)]
    entries_at = [[(8 * n, 8), (nibble, 3)] for n, nibble in enumerate(nibbles)]
    return _iq1_codes(block, entries_at, [(nibble + 3, 1) for nibble in nibbles])


def _iq1_m_scales(isa: InstructionSet, block: Value) -> Value:
    """Each word has four scales, and then a quarter of the bits of d."""
    words = [8 * (48 + 2 * n) for n in range(4)]
    unit = isa.widen(_number(block, *((word + 12, 4) for word in words)).to(I16))
    return _iq1_scales(unit, block, [word + 3 * n for word in words for n in range(4)])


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
    "iq1_s": Expansion(32, _iq1_s_codes, _iq1_s_scales),
    "iq1_m": Expansion(16, _iq1_m_codes, _iq1_m_scales),
    "q1_0": Expansion(128, _q1_codes, partial(_one_scale, 0)),
    "q2_0": Expansion(64, _q2_codes, partial(_one_scale, 0)),
    "nvfp4": Expansion(NVFP4_GROUP, _nvfp4_codes, _nvfp4_scales),
    **{
        name: Expansion(grid.group, partial(_grid_codes, name, grid), partial(_grid_scales, grid))
        for name, grid in GRIDS.items()
    },
    "tq1_0": Expansion(BLOCK, _tq1_codes, partial(_one_scale, 52)),
    "tq2_0": Expansion(BLOCK, _tq2_codes, partial(_one_scale, 64)),
}
