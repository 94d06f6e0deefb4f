"""A product with many tokens, which is bound by arithmetic.

`stage` unpacks some rows, `transpose` turns them into a panel with one row in each lane, and `tile` multiplies the
panel by several tokens at once. A staged int8 row is DEPTH codes, then scales, then any minimums.
"""

from collections.abc import Iterator

from .activations import Form, Int8, span_sizes
from .control import loop, sweep
from .isa import InstructionSet
from .unpacking import Row, Weights, float_span_sizes, load_floats
from .vectors import F32, I8, I32, Element, Value, Variable, transposed, zeros

DEPTH = 1024  # bytes of each row that are staged at a time, so that a panel stays in the first-level cache
Sums = dict[tuple[int, int], Variable]  # by token, and by vector of rows


def tile_shape(isa: InstructionSet, *, int8: bool) -> tuple[int, int]:
    """Vectors of rows by tokens: as many sums as the registers hold."""
    if int8:
        return 2, 6 if isa.registers > 16 else 4
    return 4 if isa.registers > 16 else 2, 6


def _factor_count(form: Form) -> int:
    return 2 if form.bias is None else 1


def staged_int8_bytes(form: Form) -> int:
    return DEPTH + _factor_count(form) * DEPTH // form.group * 4


def stage_int8(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value,
    start: Value, depth: Value,
) -> None:  # fmt: skip
    matrix, int8 = Row(isa, weights, planes), Int8.of(isa, weights)
    for row in loop(rows):
        staged = out + row * staged_int8_bytes(int8.for_tiles)
        for column, count in sweep(depth, span_sizes(weights)):
            span = matrix.span(first + row, start + column, count)
            for wanted, codes in span.codes(min(count, isa.width)):
                (staged + column + wanted.start).store(codes ^ int8.flip)
            for n, factor in enumerate(int8.factors(span, weights)[: _factor_count(int8.for_tiles)]):
                (staged + DEPTH + (column + n * DEPTH) // int8.group * 4).store(factor)


def stage_float(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value,
    start: Value, depth: Value,
) -> None:  # fmt: skip
    matrix = Row(isa, weights, planes)
    for row in loop(rows):
        for column, count in sweep(depth, float_span_sizes(isa, weights)):
            for offset, values in matrix.span(first + row, start + column, count).floats():
                (out + row * DEPTH + (column + offset) * 4).store(values)


def transpose(isa: InstructionSet, panel: Value, staged: Value, rows: Value, row_bytes: Value) -> None:
    """One vector's worth of rows into a panel of `rows`. Four bytes move as one, be they a float or four codes."""
    for offset in loop(row_bytes, isa.width):
        square = [(staged + row_bytes * n + offset).load(I32, isa.lanes) for n in range(isa.lanes)]
        for n, vector in enumerate(transposed(square)):
            (panel + (offset + 4 * n) * rows).store(vector)


def _tiles(
    isa: InstructionSet, vectors: int, counts: tuple[int, ...], out: Value, stride: Value, tokens: Value, start: Value
) -> Iterator[tuple[list[Value], Sums]]:
    """Some tokens and their sums, which are then stored. Sums go on from those in `out`, unless `start` is 0."""
    for token, count in sweep(tokens, counts):
        places = {(t, v): out + (token + t) * stride + v * isa.width for t in range(count) for v in range(vectors)}
        sums = {key: Variable((start > 0).select(place.load(F32, isa.lanes), 0)) for key, place in places.items()}
        yield [token + t for t in range(count)], sums
        for key, place in places.items():
            place.store(sums[key].value)


def tile_int8(
    isa: InstructionSet, form: Form, largest: int | None, out: Value, out_stride: Value, panel: Value,
    x: Value, x_stride: Value, tokens: Value, width: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """out[token, row] += panel . x[token, start : start + depth]"""
    (vectors, most), group = tile_shape(isa, int8=True), form.group

    def panel_row(offset: Value, element: Element) -> list[Value]:
        place = panel + offset * (vectors * isa.lanes)
        return [(place + v * isa.width).load(element, isa.lanes) for v in range(vectors)]

    for some_tokens, sums in _tiles(isa, vectors, (most, 2, 1), out, out_stride, tokens, start):
        rows = [x + token * x_stride for token in some_tokens]
        for column in loop(depth, group):
            x_scales = [row + width + (start + column) // group * 4 for row in rows]
            offsets = [place + width // group * 4 for place in x_scales]
            initial = [place.load(I32).splat(isa.lanes) if form.bias else zeros(x, I32, isa.lanes) for place in offsets]
            products = {(t, v): isa.byte_sum(initial[t], largest) for t, v in sums}
            for offset in range(0, group, 4):
                codes = panel_row(column + offset, I32)
                for t, row in enumerate(rows):
                    four = (row + start + column + offset).load(I32).splat(isa.lanes).view(I8)
                    for v in range(vectors):
                        products[t, v].add(codes[v].view(I8), four)
            factors = [panel_row(DEPTH + (column + n * DEPTH) // group * 4, F32) for n in range(_factor_count(form))]
            for (t, v), total in sums.items():
                total.add_product(products[t, v].total().to(F32), factors[0][v] * x_scales[t].load(F32))
                if form.bias is None:
                    total.add_product(factors[1][v], offsets[t].load(F32))


def tile_float(
    isa: InstructionSet, element: str, out: Value, out_stride: Value, panel: Value,
    x: Value, x_stride: Value, tokens: Value, _width: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """The same for a panel of f32, or of f16 as the key/value cache may be."""
    (vectors, most), size = tile_shape(isa, int8=False), 4 if element == "f32" else 2
    for some_tokens, sums in _tiles(isa, vectors, (most, 4, 3, 2, 1), out, out_stride, tokens, start):
        for column in loop(depth):
            places = [panel + (column * vectors + v) * (isa.lanes * size) for v in range(vectors)]
            values = [load_floats(isa, element, place, isa.lanes) for place in places]
            for (t, v), total in sums.items():
                total.add_product(values[v], (x + some_tokens[t] * x_stride + (start + column) * 4).load(F32))
