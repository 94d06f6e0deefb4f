"""The nearest entry of a grid, for sixteen runs of weights at once.

An entry's error is the sum of its two halves', and there are far fewer halves than entries. So the
error of each weight at each level comes first, then that of each half, and then the least sum.
The last byte of a half's error says which levels it has, so a minimum carries that along.
"""

from collections.abc import Iterator
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from ...quant import Array
from ...quant.lattices import Lattice, nearest_entries
from ..compiler.control import loop
from ..compiler.isa import InstructionSet
from ..compiler.vectors import (
    F32,
    I8,
    I32,
    I64,
    Value,
    Variable,
    constant_bytes,
    stack_memory,
    zeros,
)
from .tracing import LANES, Traced

VECTOR = 4 * LANES  # bytes
TAG = 0xFF


class _Tables(NamedTuple):
    """Of int32. A place is that of an error, in bytes."""

    levels: list[int]
    tag_bits: int  # for each weight
    halves: Array  # a row has a tag, and the places of its weights' levels
    entries: Array  # a row has the place of a first half, and those of some that may follow it


@cache
def _tables(lattice: Lattice) -> _Tables:
    levels = np.unique(lattice.entries)
    size = lattice.entry_size // 2
    bits = 8 // size
    digits = np.searchsorted(levels, lattice.entries)
    places = (digits + np.arange(2 * size) * len(levels)).reshape(-1, size)
    halves, numbers = np.unique(places, axis=0, return_inverse=True)
    tags = halves % len(levels) @ (1 << bits * np.arange(size))
    firsts, seconds = numbers.reshape(-1, 2).T
    together = 4 if len(firsts) < 512 else 8
    entries = []
    for first in np.unique(firsts):
        following = seconds[firsts == first]
        for start in range(0, len(following), together):
            entries.append([first, *np.resize(following[start : start + together], together)])
    tagged = np.c_[tags, halves * VECTOR].astype("<i4")
    return _Tables(levels.tolist(), bits, tagged, np.array(entries, "<i4") * VECTOR)


def _rows(beside: Value, name: str, table: Array) -> Iterator[list[Value]]:
    """A loop over a table."""
    start = constant_bytes(beside, name, table.tobytes())
    for row in loop(start + table.nbytes, table[0].nbytes, start):
        yield [(row + 4 * n).load(I32).to(I64, signed=False) for n in range(table.shape[1])]


def _nearest(isa: InstructionSet, lattice: Lattice, x: list[Value], w: list[Value]) -> list[Value]:
    levels, tag_bits, halves, entries = _tables(lattice)
    by_level = stack_memory(x[0], len(x) * len(levels) * VECTOR)
    for weight, (value, importance) in enumerate(zip(x, w)):
        for number, level in enumerate(levels):
            miss = value - level
            (by_level + (weight * len(levels) + number) * VECTOR).store(importance * miss * miss)

    by_half = stack_memory(by_level, len(halves) * VECTOR)
    out = Variable(by_half)
    for tag, *places in _rows(by_half, f"{lattice}_halves", halves):
        error = reduce(Value.__add__, ((by_level + place).load(F32, LANES) for place in places))
        out.value.store(error.view(I32) & ~TAG | tag.to(I32))
        out.value += VECTOR

    # Errors are never negative, so their bits are in their order, and integers compare faster.
    least = Variable(zeros(by_half, I32, LANES) + 0x7FFFFFFF)
    best = [Variable((by_half + int(place)).load(I32, LANES)) for place in entries[0, :2]]
    for places in _rows(by_half, f"{lattice}_entries", entries):
        first, *seconds = ((by_half + place).load(I32, LANES) for place in places)
        second = reduce(lambda a, b: a.apply("smin", b), seconds)
        error = (first.view(F32) + second.view(F32)).view(I32)
        is_less = error < least.value
        least.value = least.value.apply("smin", error)
        for kept, half in zip(best, (first, second)):
            kept.value = is_less.select(half, kept.value)

    mask = (1 << tag_bits) - 1
    numbers = [half.value >> shift & mask for half in best for shift in range(0, 8, tag_bits)]
    padded = levels + [0] * (16 - len(levels))
    return [isa.look_up(number.to(I8), padded).to(F32) for number in numbers]


@nearest_entries.register(Traced)
def _nearest_entries(x: Any, w: Any, lattice: Lattice) -> Any:
    count = len(x.vectors)
    size = lattice.entry_size
    memory = stack_memory(x.vectors[0], 2 * count * VECTOR)
    for number, vector in enumerate([*x.vectors, *w.vectors]):
        (memory + number * VECTOR).store(vector)
    for run in loop(memory + count * VECTOR, size * VECTOR, memory):
        places = [run + weight * VECTOR for weight in range(size)]
        values = [place.load(F32, LANES) for place in places]
        importance = [(place + count * VECTOR).load(F32, LANES) for place in places]
        for place, code in zip(places, _nearest(x.isa, lattice, values, importance)):
            place.store(code)
    return Traced(x.isa, x.groups, [(memory + n * VECTOR).load(F32, LANES) for n in range(count)])
