"""Types whose codes are not fields of bits: grids, signs, small floats and digits in base 3.

A block is expanded to signed bytes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...quant.codebook import Fp4
from ...quant.lattices import LATTICES, Lattice
from ...quant.nvfp4 import NVFP4_GROUP, NVFP4_GROUPS, nvfp4_scales
from ..compiler.isa import InstructionSet
from ..compiler.vectors import F32, I8, I16, Value, constant_bytes, join, zeros
from .grids import BLOCK, Codes, are_clear, group_scales, number_at, signed_codes, sizes_and_signs


class Expansion(NamedTuple):
    group: int
    codes: Callable[[InstructionSet, list[Value]], Codes]  # from the addresses of some blocks
    scales: Callable[[InstructionSet, Value], Value]  # of a block, one float for each group
    magnitude: Callable[[], int]  # that no code passes
    # The codes' sizes and their signs, if a block stores them apart.
    apart: Callable[[InstructionSet, Value], tuple[Codes, Codes]] | None = None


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
    return are_clear((block + 2).load(I8, 16), range(128)).select(0 - ones, ones)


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
    numbers = [number_at(block, (8 * group, 8)) for group in range(NVFP4_GROUPS)]
    return join([(table + 4 * number).load(F32) for number in numbers])


def _at_once(
    of_block: Callable[[InstructionSet, Value], Value],
) -> Callable[[InstructionSet, list[Value]], Codes]:
    return lambda isa, blocks: join([of_block(isa, block) for block in blocks]).pick


def _of_lattice(lattice: Lattice) -> Expansion:
    def magnitude() -> int:
        return int(abs(lattice.entries).max()) + lattice.is_shifted

    codes = partial(signed_codes, lattice)
    apart = None if lattice.is_shifted else partial(sizes_and_signs, lattice)
    return Expansion(lattice.group, codes, partial(group_scales, lattice), magnitude, apart)


EXPANSIONS = {
    "q1_0": Expansion(128, _at_once(_q1_codes), partial(_one_scale, 0), lambda: 1),
    "q2_0": Expansion(64, _at_once(_q2_codes), partial(_one_scale, 0), lambda: 2),
    "nvfp4": Expansion(
        NVFP4_GROUP, _at_once(_nvfp4_codes), _nvfp4_scales, lambda: max(Fp4().values)
    ),
    **{lattice.name: _of_lattice(lattice) for lattice in LATTICES},
    "tq1_0": Expansion(BLOCK, _at_once(_tq1_codes), partial(_one_scale, 52), lambda: 1),
    "tq2_0": Expansion(BLOCK, _at_once(_tq2_codes), partial(_one_scale, 64), lambda: 2),
}
