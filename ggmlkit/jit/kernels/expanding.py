"""Types whose codes are not fields of bits: grids, signs, small floats and digits in base 3.

A block is expanded to signed bytes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...quant.codebook import Fp4
from ...quant.lattices import LATTICES, SIGNED, Lattice, Place
from ...quant.nvfp4 import NVFP4_GROUP, NVFP4_GROUPS, nvfp4_scales
from ..compiler.isa import InstructionSet
from ..compiler.vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Value,
    constant_bytes,
    join,
    opaque,
    through_memory,
    zeros,
)

BLOCK = 256


Codes = Callable[[Sequence[int]], Value]  # the signed bytes of these weights


class Expansion(NamedTuple):
    group: int
    codes: Callable[[InstructionSet, list[Value]], Codes]  # from the addresses of some blocks
    scales: Callable[[InstructionSet, Value], Value]  # of a block, one float for each group
    magnitude: Callable[[], int]  # that no code passes


def _number(block: Value, *places: Place) -> Value:
    """One number from its pieces, low bits first."""
    number = block.like(0)
    low = 0
    for bit, width in places:
        stored = (block + bit // 8).load(I8 if bit % 8 + width <= 8 else I16).to(I64, signed=False)
        number |= (stored >> bit % 8 & (1 << width) - 1) << low
        low += width
    return number


def _numbers(lattice: Lattice, block: Value, numbers: Sequence[Sequence[Place]]) -> Value:
    """The same for many at once, in 16-bit lanes."""
    total = zeros(block, I16, len(numbers))
    low = 0
    for places in zip(*numbers):
        width = places[0][1]
        firsts = [bit // 8 for bit, _ in places]
        lasts = [(bit + width - 1) // 8 for bit, _ in places]
        window = 1 << (max(lasts) - min(firsts)).bit_length()
        start = min(min(firsts), lattice.size - window)
        data = (block + start).load(I8, window)
        if firsts == lasts:
            words = data.pick(byte - start for byte in firsts).to(I16, signed=False)
        else:
            words = data.pick(byte - start for pair in zip(firsts, lasts) for byte in pair).view(
                I16
            )
        total |= (words >> [bit % 8 for bit, _ in places] & (1 << width) - 1) << low
        low += width
    return total


def _are_clear(data: Value, bits: Sequence[int]) -> Value:
    """A lane for each of those bits of some bytes."""
    return (data.pick(bit // 8 for bit in bits) & [1 << bit % 8 for bit in bits]).equals(0)


def _entries_from_memory(lattice: Lattice, block: Value) -> Codes:
    size = lattice.entry_size
    table = opaque(constant_bytes(block, lattice.name, lattice.entries.tobytes()))
    places = [lattice.entry(n) for n in range(BLOCK // size)]
    is_byte = places[0][0][1] == 8 and len(places[0]) == 1
    indices = None if is_byte else through_memory(_numbers(lattice, block, places))

    def entry(number: int) -> Value:
        index = indices(number) if indices else _number(block, *places[number])
        return (table + index * size).load(I64 if size == 8 else I32)

    return lambda wanted: join([entry(weight // size) for weight in wanted[::size]]).view(I8)


def _entries_from_registers(lattice: Lattice, isa: InstructionSet, block: Value) -> Codes:
    """An entry's levels fit 16 bits: the even weights' in one byte, the odd ones' in the other."""
    size = lattice.entry_size
    levels, digits = np.unique(lattice.entries, return_inverse=True)
    bits = 16 // size
    shifts = [weight // 2 * bits + weight % 2 * 8 for weight in range(size)]
    packed = (digits.reshape(-1, size) << shifts).sum(axis=1).astype("<u2")
    table = opaque(constant_bytes(block, lattice.name, packed.tobytes()))
    indices = _numbers(lattice, block, [lattice.entry(n) for n in range(BLOCK // size)])
    words = join([isa.look_up_words(some, table, len(packed)) for some in indices.split(32)])

    def entries(wanted: Sequence[int]) -> Value:
        evens = wanted[::2]
        pairs = words.pick(n // size for n in evens) >> [shifts[n % size] for n in evens]
        return isa.look_up(pairs.view(I8) & (1 << bits) - 1, np.resize(levels, 16).tolist())

    return entries


def _lattice_codes(lattice: Lattice, isa: InstructionSet, blocks: list[Value]) -> Codes:
    """They are wanted in whole entries."""
    (block,) = blocks
    if isa.permutes:
        entries = _entries_from_registers(lattice, isa, block)
    else:
        entries = _entries_from_memory(lattice, block)
    places = dict.fromkeys(lattice.signs(n) for n in range(BLOCK // SIGNED))
    signs = _numbers(lattice, block, [[place] for place in places]).to(I8)
    if lattice.has_parity:
        signs |= signs.apply("ctpop") << 7

    def codes(wanted: Sequence[int]) -> Value:
        sizes = entries(wanted)
        if lattice.is_shifted:
            return sizes + (1 - signs - signs).pick(weight // lattice.span for weight in wanted)
        return _are_clear(signs, wanted).select(sizes, 0 - sizes)

    return codes


def _lattice_scales(lattice: Lattice, isa: InstructionSet, block: Value) -> Value:
    scales = _numbers(lattice, block, [[lattice.scale(n)] for n in range(BLOCK // lattice.group)])
    d = isa.widen(_number(block, *lattice.d).to(I16))
    return (scales * 2 + 1).to(I32, signed=False).to(F32) * (d * lattice.unit)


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
    return _are_clear((block + 2).load(I8, 16), range(128)).select(0 - ones, ones)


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


def _at_once(
    of_block: Callable[[InstructionSet, Value], Value],
) -> Callable[[InstructionSet, list[Value]], Codes]:
    return lambda isa, blocks: join([of_block(isa, block) for block in blocks]).pick


def _of_lattice(lattice: Lattice) -> Expansion:
    def magnitude() -> int:
        return int(abs(lattice.entries).max()) + lattice.is_shifted

    codes = partial(_lattice_codes, lattice)
    return Expansion(lattice.group, codes, partial(_lattice_scales, lattice), magnitude)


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
