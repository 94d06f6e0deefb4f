"""From a block of an IQ1, IQ2 or IQ3 type to its entries of the grid, their signs and scales."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ...quant import Array
from ...quant.lattices import SIGNED, Lattice, Place
from ..compiler.isa import InstructionSet
from ..compiler.vectors import F32, I8, I16, I32, I64, Value, constant_bytes, join, opaque, zeros

BLOCK = Lattice.block
Codes = Callable[[Sequence[int]], Value]  # a byte for each of these weights


def number_at(block: Value, *places: Place) -> Value:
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
        # A shift to the left is a product, which AVX2 has for each lane by itself.
        at_top = words << [16 - width - bit % 8 for bit, _ in places]
        total |= at_top >> 16 - width << low
        low += width
    return total


def are_clear(data: Value, bits: Sequence[int]) -> Value:
    """A lane for each of those bits of some bytes."""
    return (data.pick(bit // 8 for bit in bits) & [1 << bit % 8 for bit in bits]).equals(0)


def _rows(lattice: Lattice, block: Value, table: Array, pieces: int) -> Codes:
    """Of a table, by so many pieces of each index."""
    size = lattice.entry_size
    start = opaque(constant_bytes(block, lattice.name, table.tobytes()))
    first, _ = lattice.entry(0)[0]

    @cache
    def word(number: int) -> Value:
        """Left alone, LLVM would load each index by itself, and loads bound this loop."""
        return opaque((block + first // 8 + 4 * number).load(I32).to(I64, signed=False))

    def row(number: int) -> Value:
        index = block.like(0)
        for bit, width in reversed(lattice.entry(number)[:pieces]):
            at, shift = divmod(bit - first, 32)
            index = index << width | word(at) >> shift & (1 << width) - 1
        # As floats, x86 loads them straight into their lanes.
        return (start + index * size).load(F32, size // 4)

    return lambda wanted: join([row(weight // size) for weight in wanted[::size]]).view(I8)


def _entries_from_memory(lattice: Lattice, isa: InstructionSet, block: Value) -> Codes:
    """Where an index has high bits apart, the entries that differ only in those share a row."""
    size = lattice.entry_size
    if len(lattice.entry(0)) == 1 or lattice.is_shifted:
        return _rows(lattice, block, lattice.entries, pieces=2)
    levels, digits = np.unique(lattice.entries, return_inverse=True)
    pages = digits.reshape(-1, 256, size)
    bits = 8 // len(pages)
    table = sum(page << bits * number for number, page in enumerate(pages))
    rows = _rows(lattice, block, np.asarray(table, np.uint8), pieces=1)

    def entries(wanted: Sequence[int]) -> Value:
        highs = [lattice.entry(weight // size)[1][0] for weight in wanted[::4]]
        first = min(min(highs) // 8, lattice.size - 4)
        word = (block + first).load(I32).splat(len(highs))
        page = word >> [bit - 8 * first for bit in highs] & len(pages) - 1
        own = (rows(wanted).view(I32) >> page * bits).view(I8) & (1 << bits) - 1
        return isa.look_up(own, np.resize(levels, 16).tolist())

    return entries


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


def _entries_and_signs(lattice: Lattice, isa: InstructionSet, block: Value) -> tuple[Codes, Value]:
    """Entries are wanted whole. A byte holds the signs of eight weights."""
    if isa.permutes:
        entries = _entries_from_registers(lattice, isa, block)
    else:
        entries = _entries_from_memory(lattice, isa, block)
    places = dict.fromkeys(lattice.signs(n) for n in range(BLOCK // SIGNED))
    signs = _numbers(lattice, block, [[place] for place in places]).to(I8)
    if lattice.has_parity:
        signs |= signs.apply("ctpop") << 7
    return entries, signs


def signed_codes(lattice: Lattice, isa: InstructionSet, blocks: list[Value]) -> Codes:
    entries, signs = _entries_and_signs(lattice, isa, *blocks)

    def codes(wanted: Sequence[int]) -> Value:
        sizes = entries(wanted)
        if lattice.is_shifted:
            return sizes + (1 - signs - signs).pick(weight // lattice.span for weight in wanted)
        return are_clear(signs, wanted).select(sizes, 0 - sizes)

    return codes


def sizes_and_signs(lattice: Lattice, isa: InstructionSet, block: Value) -> tuple[Codes, Codes]:
    sizes, bits = _entries_and_signs(lattice, isa, block)
    words = bits.view(I64)

    def signs(wanted: Sequence[int]) -> Value:
        """They lie within 64 weights. A bit that is set carries into the top of its byte."""
        data = words.lane(wanted[0] // 64).splat(len(wanted) // 8).view(I8)
        own = data.pick(n // 16 * 16 + weight % 64 // 8 for n, weight in enumerate(wanted))
        return (own & [1 << weight % 8 for weight in wanted]) + 0x7F

    return sizes, signs


def group_scales(lattice: Lattice, isa: InstructionSet, block: Value) -> Value:
    scales = _numbers(lattice, block, [[lattice.scale(n)] for n in range(BLOCK // lattice.group)])
    d = isa.widen(number_at(block, *lattice.d).to(I16))
    return (scales * 2 + 1).to(I32, signed=False).to(F32) * (d * lattice.unit)
