"""Fast encoders, from float rows to any type that we write.

They measure their own error on the way.
"""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from ...quant import Array, Bytes, CodedType, Floats, StorageType
from ...quant.digits import FRACTIONS, Digits
from ...quant.float8 import Float8Rows
from ...quant.lattices import Lattice
from ...quant.layout import Bits, Blocks, Field, Layout
from ...quant.rules import total
from ..compiler.control import loop
from ..compiler.isa import InstructionSet
from ..compiler.routines import kernel, words
from ..compiler.vectors import F32, I8, I16, I32, Value, Variable, join, transposed, zeros
from . import lattices  # noqa: F401  It tells `Traced` how to search a grid
from .functions import to_bf16
from .tracing import LANES, Traced
from .unpacking import FLOAT_TYPES, Weights, load_floats


def batch_size(target: StorageType) -> int | None:
    """The weights that the target's kernel takes at a time, or None if it has no kernel."""
    if isinstance(target, CodedType):
        layout = target.layout
        has_kernel = layout.group in (16, 32, 64, 128) and not isinstance(layout, Float8Rows)
        return LANES * layout.group if has_kernel else None
    return LANES if target.name in FLOAT_TYPES else None


def _loose(lattice: Lattice) -> Layout:
    """A kernel leaves a lattice's numbers in whole bytes, and NumPy packs them."""
    areas = {"d": 4, "s": lattice.block // lattice.group, "q": lattice.block}
    codes, scales = (Field((Bits(area, 8, lambda i: (i, 0)),)) for area in "qs")
    return Layout(lattice.block, lattice.group, areas, codes, scales)


def encode(
    out: Bytes, target: StorageType, data: Bytes, source: StorageType, count: int,
    importance: Floats | None = None, *, is_final: bool = False,
) -> Array:  # fmt: skip
    """Encode the first `count` weights. `importance` is that of a row's columns.

    Returns the sums of their squared errors and of their squares.
    """
    sums = np.zeros(2, np.float32)
    if not isinstance(target, CodedType):
        routine = kernel(encode_floats, Weights(target), source.name)
        routine(words(out.ctypes.data, data.ctypes.data, count, sums.ctypes.data))
        return sums
    layout = target.layout
    written = out
    if isinstance(layout, Lattice):
        written = np.empty((count // layout.block, _loose(layout).size), np.uint8)
    is_weighted = importance is not None
    columns = np.zeros(0, np.float32) if importance is None else importance
    # A batch may go on into the next rows.
    repeated = np.resize(columns, len(columns) + LANES * layout.group)
    addresses = (array.ctypes.data for array in (written, data, repeated, sums))
    routine = kernel(
        encode_blocks, Weights(target), source.name, is_weighted, is_weighted and is_final
    )
    routine(words(*addresses, count, len(columns)))
    if isinstance(layout, Lattice):
        with np.errstate(all="ignore"):
            out[: target.bytes_for(count)] = layout.pack(_loose(layout).unpack(written)).ravel()
    return sums


def _measured(sums: Value) -> Iterator[tuple[Variable, Variable]]:
    error, energy = (Variable(zeros(sums, F32, LANES)) for _ in range(2))
    yield error, energy
    sums.store(join([error.value.sum(), energy.value.sum()]))


def encode_floats(
    isa: InstructionSet,
    target: Weights,
    source: str,
    out: Value,
    data: Value,
    count: Value,
    sums: Value,
) -> None:
    storage = target.storage
    for error, energy in _measured(sums):
        for start in loop(count, LANES):
            x = load_floats(isa, source, data + start * (4 if source == "f32" else 2), LANES)
            place = out + start * storage.size
            place.store({"f32": x, "f16": isa.narrow(x), "bf16": to_bf16(x)}[storage.name])
            miss = load_floats(isa, storage.name, place, LANES) - x
            error.add_product(miss, miss)
            energy.add_product(x, x)


def _traced(
    isa: InstructionSet, layout: Layout | Lattice | Digits, source: str, data: Value, start: Value
) -> Any:
    """Sixteen groups from `start` on, one in each lane."""
    size = 4 if source == "f32" else 2
    vectors = []
    for first in range(0, layout.group, LANES):
        places = [data + (start + group * layout.group + first) * size for group in range(LANES)]
        vectors += transposed([load_floats(isa, source, place, LANES) for place in places])
    return Traced(isa, layout.block // layout.group, vectors)


def encode_blocks(
    isa: InstructionSet, target: Weights, source: str, is_weighted: bool, is_final: bool,
    out: Value, data: Value, importance: Value, sums: Value, count: Value, width: Value,
) -> None:  # fmt: skip
    storage = target.storage
    assert isinstance(storage, CodedType)
    layout = storage.layout
    assert not isinstance(layout, Float8Rows)
    for error, energy in _measured(sums):
        for start in loop(count, LANES * layout.group):
            x = _traced(isa, layout, source, data, start)
            w: Any = _traced(isa, layout, "f32", importance, start % width) if is_weighted else None
            blocks: Any = storage.fit(x, w, is_final=is_final)
            floats = {"d": blocks.d, "m": blocks.m}
            stored = {
                name: layout.as_stored(each) for name, each in floats.items() if each is not None
            }
            miss: Any = blocks._replace(**stored).values() - x
            for variable, term in ((error, miss), (energy, x)):
                squares: Any = total(term * term)
                variable.value = variable.value + squares.vectors[0]
            if isinstance(layout, Digits):
                _pack_digits(isa, layout, blocks, out + start // layout.block * layout.size)
            else:
                fields = _loose(layout) if isinstance(layout, Lattice) else layout
                place = out + start // fields.block * fields.size
                _pack(isa, fields, fields.with_indices(blocks), place)


def _in_order(traced: Any) -> list[Value]:
    """A traced field's numbers as bytes, one vector for each block."""
    vectors: list[Value] = [vector.to(I32) for vector in traced.vectors]
    if len(vectors) == 1:
        return vectors[0].to(I8).split(traced.groups)
    squares = [
        transposed(vectors[first : first + LANES]) for first in range(0, len(vectors), LANES)
    ]
    groups = [join([square[group].to(I8) for square in squares]) for group in range(LANES)]
    return [join(groups[first : first + traced.groups]) for first in range(0, LANES, traced.groups)]


def _pack(isa: InstructionSet, layout: Layout, blocks: Blocks, out: Value) -> None:
    """`Layout.pack`, on registers."""
    groups = layout.block // layout.group
    numbers = {name: _in_order(getattr(blocks, name)) for name in layout.fields}
    floats = {name: getattr(blocks, name).vectors[0] for name in layout.floats}
    if layout.has_brain_floats:  # its rules have rounded them
        floats = {name: (vector.view(I32) >> 16).to(I16) for name, vector in floats.items()}
    elif layout.areas["d"] == 2:
        floats = {name: isa.narrow(vector) for name, vector in floats.items()}
    elif layout.has_exponents:
        floats["d"] = ((floats["d"].view(I32) >> 23) + 1).to(I8)
    for block in range(LANES // groups):
        areas = {name: [vector.lane(block * groups)] for name, vector in floats.items()}
        for name, (field, count) in layout.fields.items():
            for bits in field.parts:
                for index, byte, shift in bits.by_shift(count):
                    # The lane after the last holds zero.
                    lanes = np.full(layout.areas[bits.area], count)
                    lanes[byte] = index
                    moved = (numbers[name][block] + field.bias).pick(lanes) >> bits.low & bits.mask
                    areas.setdefault(bits.area, []).append(moved << shift)
        for name, parts in areas.items():
            (out + block * layout.size + layout.offsets[name]).store(reduce(operator.or_, parts))


def _pack_digits(isa: InstructionSet, layout: Digits, blocks: Any, out: Value) -> None:
    """`Digits.pack`, on registers."""
    scales = isa.narrow(blocks.d.vectors[0])
    lanes = layout.weights % (layout.block + 1)  # the lane after the last holds zero
    for block, codes in enumerate(_in_order(blocks.codes)):
        digits = (codes + 1) // layout.step
        terms = (digits.pick(own) * layout.base**n for n, own in enumerate(lanes.T))
        numbers = reduce(operator.add, terms)
        if layout.base == 3:
            numbers = ((numbers.to(I16, signed=False) * 256 + (FRACTIONS - 1)) // FRACTIONS).to(I8)
        start = out + block * layout.size
        (start + layout.offsets["q"]).store(numbers)
        (start + layout.offsets["d"]).store(scales.lane(block * blocks.d.groups))
