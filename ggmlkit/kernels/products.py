"""The vector kernels of a matrix product, in two arithmetics: int8 for quantised weights, else float32.

For a few tokens, `dot` streams each row of weights once. For many, `stage` unpacks some rows, `transpose`
turns them into a panel with one row in each lane, and `tile` multiplies the panel by several tokens at once.

An int8 activation row is `width` codes, then for each group a scale, then for each group the sum of its
values. A staged int8 row is DEPTH codes, then scales, then minimums.

For `dot` the codes lie in two runs, each with one half of every group. Both halves then add up in the same
lanes, so scales are applied half as often, and the two nibbles of a byte come from one load. The eight
activations that meet in a lane have a scale of their own, which costs almost nothing and rounds them more finely.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from math import lcm

from .isa import InstructionSet
from .unpacking import Row, Span, Weights, load_floats
from .vectors import F32, I8, I32, Value, Variable, join, loop, sweep, transposed, zeros

DEPTH = 1024  # bytes of each row that are staged at a time, so that a panel stays in the first-level cache
CHAINS = 4  # sums kept apart, to hide the latency of each addition
# The runs into which the indices of a group are dealt.
ORDERS: dict[str, Callable[[range], list[range]]] = {
    "natural": lambda group: [group],
    "halves": lambda group: [group[: len(group) // 2], group[len(group) // 2 :]],
    "even_odd": lambda group: [group[::2], group[1::2]],
}


@dataclass(frozen=True)
class Int8:
    """The int8 arithmetic for one storage type on one instruction set."""

    group: int  # activations that share a scale
    signed: bool  # the codes go to `dot` as signed bytes
    flip: int  # 128 if signed codes are made unsigned
    bias: int
    halves: str  # the order in which `dot` takes a group, of `ORDERS`

    @classmethod
    def of(cls, isa: InstructionSet, weights: Weights) -> "Int8":
        layout = weights.layout
        if layout and layout.codes.width < 8 and not layout.codebook:
            paired = layout.codes.parts[0].place(1)[0] == 0  # neighbours share a byte
            return cls(min(32, layout.group), False, 0, layout.codes.bias, "even_odd" if paired else "halves")
        flip = 128 if isa.offset_bytes else 0
        return cls(min(32, weights.group), not flip, flip, flip, "halves")

    @staticmethod
    def suits(weights: Weights, width: int) -> bool:
        block = weights.storage.block
        return block >= 16 and 256 % block == 0 and width % 32 == 0


def tile_shape(isa: InstructionSet, *, int8: bool) -> tuple[int, int]:
    """Vectors of rows by tokens: as many sums as the registers hold."""
    if int8:
        return 2, 6 if isa.registers > 16 else 4
    return 4 if isa.registers > 16 else 2, 6


def _int8_steps(weights: Weights) -> list[int]:
    return sorted({lcm(size, weights.storage.block) for size in (256, 64, 32)}, reverse=True)


def _float_steps(isa: InstructionSet, weights: Weights) -> list[int]:
    block = weights.storage.block
    return sorted({max(1, size // block) * block for size in (CHAINS * isa.lanes, isa.lanes, 1)}, reverse=True)


def _shared_maximum(magnitudes: Value, count: int) -> Value:
    """In each lane, the largest of its run of `count` lanes."""
    for bit in range(count.bit_length() - 1):
        magnitudes = magnitudes.apply("smax", magnitudes.pick(lane ^ 1 << bit for lane in range(magnitudes.lanes)))
    return magnitudes


def quantise(isa: InstructionSet, group: int, order: str, out: Value, x: Value, width: Value) -> None:
    runs = ORDERS[order](range(group))
    sharing = group if len(runs) == 1 else 4  # codes of each run that share a scale
    per_scale = sharing * len(runs)
    for column in loop(width, group):
        parts = [(x + column * 4).load(F32, group).pick(run) for run in runs]
        # As integers NaN is the largest magnitude of all, so it reaches the scale and is not lost.
        magnitudes = reduce(lambda a, b: a.apply("smax", b), (part.apply("fabs").view(I32) for part in parts))
        largest = _shared_maximum(magnitudes, sharing).view(F32)
        usable, scales = (largest > 1e-30) & (largest < float("inf")), largest * (1 / 127)
        codes = [usable.select((part * (127 / largest)).apply("rint"), 0) for part in parts]
        for n, part in enumerate(codes):
            (out + (width * n + column) // len(runs)).store(part.to(I32).to(I8))
        (out + width + column // per_scale * 4).store(scales.pick(range(0, scales.lanes, sharing)))
        (out + width + (width // per_scale + column // group) * 4).store((reduce(Value.__add__, codes) * scales).sum())


def _group_factors(span: Span, weights: Weights, int8: Int8) -> list[Value]:
    """The weights' scales and minimums, one for each group of activations."""
    groups = [start // weights.group for start in range(0, span.count, int8.group)]
    return [factor.pick(groups) for factor in span.affine(int8.bias)]


def _dot_halves(span: Span, int8: Int8, runs: list[Value]) -> Iterator[tuple[Value, list[int]]]:
    """Integer products with the activations at the start of both runs, and the group that each lane is of."""
    isa = span.isa
    groups = (range(start, start + int8.group) for start in range(0, span.count, int8.group))
    indices = [list(chain(*halves)) for halves in zip(*map(ORDERS[int8.halves], groups))]
    for start in range(0, span.count // 2, isa.width):
        products = zeros(runs[0], I32, isa.lanes)
        for run, wanted in zip(runs, (each[start : start + isa.width] for each in indices)):
            codes, activations = span.codes_at(wanted) ^ int8.flip, (run + start).load(I8, len(wanted))
            products = isa.dot(products, codes.padded(isa.width), activations.padded(isa.width), int8.signed)
        yield products, [index // int8.group for index in wanted[::4]]


def dot_int8(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value, x: Value, width: Value
) -> None:
    matrix, int8 = Row(isa, weights, planes), Int8.of(isa, weights)
    most_groups = 256 // int8.group
    for row in loop(rows):
        sums = [Variable(zeros(x, F32, isa.lanes)) for _ in range(2)]
        shifts = Variable(zeros(x, F32, most_groups))
        for column, count in sweep(width, _int8_steps(weights)):
            span = matrix.span(first + row, column, count)
            span.prefetch()
            scales, minimums = _group_factors(span, weights, int8)
            x_sums = (x + width + width // 2 + column // int8.group * 4).load(F32, scales.lanes)
            shifts.add_product(minimums.padded(most_groups), x_sums.padded(most_groups))
            runs = [x + (width * half + column) // 2 for half in range(2)]
            for n, (products, groups) in enumerate(_dot_halves(span, int8, runs)):
                x_scales = (x + width + column // 2 + n * isa.width).load(F32, len(groups))
                sums[n % 2].add_product(products.to(F32), (scales.pick(groups) * x_scales).padded(isa.lanes))
        rest = shifts.value.padded(max(isa.lanes, most_groups)).split(isa.lanes)
        (out + row * 4).store(reduce(Value.__add__, [sums[0].value, sums[1].value, *rest]).sum())


def dot_float(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value, x: Value, width: Value
) -> None:
    matrix = Row(isa, weights, planes)
    for row in loop(rows):
        sums = [Variable(zeros(x, F32, isa.lanes)) for _ in range(CHAINS)]
        for column, count in sweep(width, _float_steps(isa, weights)):
            span = matrix.span(first + row, column, count)
            span.prefetch()
            for n, (start, values) in enumerate(span.floats()):
                activations = (x + (column + start) * 4).load(F32, values.lanes)
                sums[n % CHAINS].add_product(values.padded(isa.lanes), activations.padded(isa.lanes))
        (out + row * 4).store(join([chain.value for chain in sums]).sum())


def staged_int8_bytes(group: int) -> int:
    return DEPTH + 2 * DEPTH // group * 4


def stage_int8(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value,
    start: Value, depth: Value,
) -> None:  # fmt: skip
    matrix, int8 = Row(isa, weights, planes), Int8.of(isa, weights)
    for row in loop(rows):
        staged = out + row * staged_int8_bytes(int8.group)
        for column, count in sweep(depth, _int8_steps(weights)):
            span = matrix.span(first + row, start + column, count)
            for wanted, codes in span.codes(min(count, isa.width)):
                (staged + column + wanted.start).store(codes ^ int8.flip)
            for n, factor in enumerate(_group_factors(span, weights, int8)):
                (staged + DEPTH + (column + n * DEPTH) // int8.group * 4).store(factor)


def stage_float(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value,
    start: Value, depth: Value,
) -> None:  # fmt: skip
    matrix = Row(isa, weights, planes)
    for row in loop(rows):
        for column, count in sweep(depth, _float_steps(isa, weights)):
            for offset, values in matrix.span(first + row, start + column, count).floats():
                (out + row * DEPTH + (column + offset) * 4).store(values)


def transpose(isa: InstructionSet, panel: Value, staged: Value, rows: Value, row_bytes: Value) -> None:
    """One vector's worth of rows into a panel of `rows`. Four bytes move as one, be they a float or four codes."""
    for offset in loop(row_bytes, isa.width):
        square = [(staged + row_bytes * n + offset).load(I32, isa.lanes) for n in range(isa.lanes)]
        for n, vector in enumerate(transposed(square)):
            (panel + (offset + 4 * n) * rows).store(vector)


def _tile_sums(
    isa: InstructionSet, out: Value, stride: Value, vectors: int, tokens: int
) -> dict[tuple[int, int], tuple[Value, Variable]]:
    places = {(t, v): out + stride * t + v * isa.width for t in range(tokens) for v in range(vectors)}
    return {key: (place, Variable(place.load(F32, isa.lanes))) for key, place in places.items()}


def tile_int8(
    isa: InstructionSet, group: int, signed: bool, out: Value, out_stride: Value, panel: Value,
    x: Value, x_stride: Value, tokens: Value, width: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """out[token, row] += panel . x[token, start : start + depth]"""
    vectors, most = tile_shape(isa, int8=True)

    def panel_row(offset: Value, element: object) -> list[Value]:
        return [
            (panel + offset * (vectors * isa.lanes) + v * isa.width).load(element, isa.lanes) for v in range(vectors)
        ]

    for token, count in sweep(tokens, (most, 2, 1)):
        sums = _tile_sums(isa, out + token * out_stride, out_stride, vectors, count)
        rows = [x + (token + t) * x_stride for t in range(count)]
        for column in loop(depth, group):
            products = {key: zeros(x, I32, isa.lanes) for key in sums}
            for offset in range(0, group, 4):
                codes = panel_row(column + offset, I32)
                for t, row in enumerate(rows):
                    four = (row + start + column + offset).load(I32).splat(isa.lanes).view(I8)
                    for v in range(vectors):
                        products[t, v] = isa.dot(products[t, v], codes[v].view(I8), four, signed)
            scales, minimums = (panel_row(DEPTH + (column + n * DEPTH) // group * 4, F32) for n in range(2))
            for (t, v), (_, total) in sums.items():
                place = rows[t] + width + (start + column) // group * 4
                total.add_product(products[t, v].to(F32), scales[v] * place.load(F32))
                total.add_product(minimums[v], (place + width // group * 4).load(F32))
        for place, total in sums.values():
            place.store(total.value)


def tile_float(
    isa: InstructionSet, element: str, out: Value, out_stride: Value, panel: Value,
    x: Value, x_stride: Value, tokens: Value, _width: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """The same for a panel of f32, or of f16 as the key/value cache may be."""
    (vectors, most), size = tile_shape(isa, int8=False), 4 if element == "f32" else 2
    for token, count in sweep(tokens, (most, 4, 3, 2, 1)):
        sums = _tile_sums(isa, out + token * out_stride, out_stride, vectors, count)
        for column in loop(depth):
            places = [panel + (column * vectors + v) * (isa.lanes * size) for v in range(vectors)]
            values = [load_floats(isa, element, place, isa.lanes) for place in places]
            for (t, v), (_, total) in sums.items():
                total.add_product(values[v], (x + (token + t) * x_stride + (start + column) * 4).load(F32))
        for place, total in sums.values():
            place.store(total.value)
