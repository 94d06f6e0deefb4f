"""A product with many tokens, which is bound by arithmetic.

`stage` unpacks some rows, `transpose` turns them into a panel with one row in each lane, and `tile`
multiplies the panel by several tokens at once. A staged row of integers is DEPTH bytes of codes,
then scales, then any minimums.
"""

from collections.abc import Iterator

from ..compiler.control import ceil_div, loop, sweep
from ..compiler.isa import InstructionSet
from ..compiler.vectors import (
    F32,
    I8,
    I32,
    I64,
    Element,
    Value,
    Variable,
    join,
    size_of,
    transposed,
    zeros,
)
from .activations import BRAIN_FLOATS, INT16, Addresses, Form, Int8, as_int16, span_sizes
from .unpacking import StoredMatrix, Weights, float_span_sizes, load_floats

# Bytes of each row that are staged at a time, so that a panel stays in the first-level cache.
DEPTH = 1024
Sums = dict[tuple[int, int], Variable]  # by token, and by vector of rows


def tile_shape(isa: InstructionSet, *, int8: bool) -> tuple[int, int]:
    """Vectors of rows by tokens: as many sums as the registers hold."""
    if int8:
        return 2, 6 if isa.registers > 16 else 4
    return 4 if isa.registers > 16 else 2, 6


def _factor_count(form: Form) -> int:
    if form == BRAIN_FLOATS:
        return 0
    return 2 if form.bias is None else 1


def staged_row_bytes(form: Form) -> int:
    return DEPTH + _factor_count(form) * DEPTH // form.group * 4


def stage_int8(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value,
    start: Value, depth: Value,
) -> None:  # fmt: skip
    matrix = StoredMatrix(isa, weights, planes)
    int8 = Int8.of(isa, weights)
    for row in loop(rows):
        staged = out + row * staged_row_bytes(int8.for_tiles)
        for column, count in sweep(depth, span_sizes(weights)):
            span = matrix.span(first + row, start + column, count)
            for wanted, codes in span.codes(min(count, isa.width), int8.lift):
                (staged + column + wanted.start).store(codes)
            for n, factor in enumerate(
                int8.factors(span, weights)[: _factor_count(int8.for_tiles)]
            ):
                (staged + DEPTH + (column + n * DEPTH) // int8.group * 4).store(factor)


def stage_int16(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value,
    start: Value, depth: Value,
) -> None:  # fmt: skip
    matrix = StoredMatrix(isa, weights, planes)
    for row in loop(rows):
        staged = out + row * staged_row_bytes(INT16)
        for number in loop(depth // INT16.group):
            span = matrix.span(first + row, start + number * INT16.group, INT16.group)
            codes, scale = as_int16(join([values for _, values in span.floats()]))
            (staged + number * INT16.code_bytes).store(codes)
            (staged + DEPTH + number * 4).store(scale)


def stage_float(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value,
    start: Value, depth: Value,
) -> None:  # fmt: skip
    matrix = StoredMatrix(isa, weights, planes)
    for row in loop(rows):
        for column, count in sweep(depth, float_span_sizes(isa, weights)):
            for offset, values in matrix.span(first + row, start + column, count).floats():
                (out + row * DEPTH + (column + offset) * 4).store(values)


def transpose(
    isa: InstructionSet,
    unit: int,
    panel: Value,
    staged: Value,
    first: Value,
    rows: Value,
    row_bytes: Value,
) -> None:
    """`isa.lanes` rows go into a panel of `rows`, from `first` on. `unit` bytes move as one."""
    side = isa.width // unit
    for offset in loop(row_bytes, isa.width):
        for top in range(0, isa.lanes, side):
            places = (staged + row_bytes * (top + n) + offset for n in range(side))
            for n, vector in enumerate(
                transposed([place.load(I32 if unit == 4 else I64, side) for place in places])
            ):
                (panel + (offset + unit * n) * rows + (first + top) * unit).store(vector)


def _tiles(
    isa: InstructionSet,
    vectors: int,
    counts: tuple[int, ...],
    out: Value,
    stride: Value,
    tokens: Value,
    start: Value,
) -> Iterator[tuple[list[Value], Sums]]:
    """Some tokens and their sums, which are then stored.

    Sums go on from those in `out`, unless `start` is 0.
    """
    for token, count in sweep(tokens, counts):
        places = {
            (t, v): out + (token + t) * stride + v * isa.width
            for t in range(count)
            for v in range(vectors)
        }
        sums = {
            key: Variable((start > 0).select(place.load(F32, isa.lanes), 0))
            for key, place in places.items()
        }
        yield [token + t for t in range(count)], sums
        for key, place in places.items():
            place.store(sums[key].value)


def _panel_rows(
    isa: InstructionSet, panel: Value, unit: int, offset: Value, element: Element
) -> list[Value]:
    """What all the rows have at one offset. A vector has `unit` bytes of each of some rows."""
    size = unit * tile_shape(isa, int8=True)[0] * isa.lanes
    start = panel + offset // unit * size + offset % unit
    return [
        (start + n).load(element, isa.width // size_of(element)) for n in range(0, size, isa.width)
    ]


def _panel_factors(
    isa: InstructionSet, panel: Value, unit: int, form: Form, number: Value
) -> list[list[Value]]:
    """A group's scales, and any minimums."""
    offsets = (DEPTH + (n * DEPTH // form.group + number) * 4 for n in range(_factor_count(form)))
    return [_panel_rows(isa, panel, unit, offset, F32) for offset in offsets]


def _groups(
    form: Form, rows: list[Value], start: Value, depth: Value
) -> Iterator[tuple[Value, list[Addresses]]]:
    """Each group's number in the panel, and where each token has it."""
    for number in loop(depth // form.group):
        yield number, [form.addresses(row, start // form.group + number) for row in rows]


def tile_integers(
    isa: InstructionSet, form: Form, largest: int | None, out: Value, out_stride: Value,
    panel: Value, x: Value, x_stride: Value, tokens: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """out[token, row] += panel . x[token, start : start + depth]"""
    vectors, most = tile_shape(isa, int8=True)
    running_sum = isa.pair_sum if form == INT16 else isa.byte_sum
    assert running_sum
    for some_tokens, sums in _tiles(isa, vectors, (most, 2, 1), out, out_stride, tokens, start):
        for number, xs in _groups(
            form, [x + token * x_stride for token in some_tokens], start, depth
        ):
            initial = [each.offsets.load(I32) if form.bias else zeros(x, I32, 0) for each in xs]
            products = {(t, v): running_sum(initial[t].splat(isa.lanes), largest) for t, v in sums}
            for offset in range(0, form.code_bytes, 4):
                codes = _panel_rows(isa, panel, 4, number * form.code_bytes + offset, I8)
                for t, each in enumerate(xs):
                    four = isa.four_in_every_lane(each.runs[0], offset)
                    for v in range(vectors):
                        products[t, v].add(codes[v], four)
            scales, *minimums = _panel_factors(isa, panel, 4, form, number)
            for (t, v), total in sums.items():
                total.add_product(
                    products[t, v].total().to(F32), scales[v] * xs[t].scales.load(F32)
                )
                for of_rows in minimums:
                    total.add_product(of_rows[v], xs[t].offsets.load(F32))


def _of_two_tokens(first: Value, second: Value, element: Element) -> Value:
    return join([first.load(element), second.load(element)]).pick([0, 0, 1, 1])


def tile_squares(
    isa: InstructionSet, form: Form, _largest: int | None, out: Value, out_stride: Value,
    panel: Value, x: Value, x_stride: Value, tokens: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """The same where a register holds a square of two tokens by two rows.

    An odd token is taken twice.
    """
    vectors, most = tile_shape(isa, int8=True)
    for some_tokens, sums in _tiles(isa, vectors, (most, 2, 1), out, out_stride, tokens, start):
        rows = [x + token * x_stride for token in (*some_tokens, some_tokens[-1])]
        token_pairs = range(ceil_div(len(some_tokens), 2))
        row_pairs = range(2 * vectors)
        squares = {(t, r): Variable(zeros(x, F32, 4)) for t in token_pairs for r in row_pairs}
        for number, xs in _groups(form, rows, start, depth):
            pairs = list(zip(xs[::2], xs[1::2]))
            initial = [
                _of_two_tokens(a.offsets, b.offsets, I32) if form.bias else zeros(x, I32, 4)
                for a, b in pairs
            ]
            products = {(t, r): initial[t] for t, r in squares}
            for offset in range(0, form.group, 8):
                codes = _panel_rows(isa, panel, 8, number * form.group + offset, I8)
                for t, pair in enumerate(pairs):
                    two_tokens = join([(each.runs[0] + offset).load(I8, 8) for each in pair])
                    for r in row_pairs:
                        products[t, r] = isa.add_square(products[t, r], two_tokens, codes[r])
            factors = _panel_factors(isa, panel, 8, form, number)
            for (t, r), total in squares.items():
                (a, b) = pairs[t]
                (scales, *minimums) = (factor[r].pick([0, 2, 0, 2]) for factor in factors)
                total.add_product(
                    products[t, r].to(F32), scales * _of_two_tokens(a.scales, b.scales, F32)
                )
                for of_rows in minimums:
                    total.add_product(of_rows, _of_two_tokens(a.offsets, b.offsets, F32))
        for (t, v), total in sums.items():
            own = [2 * (t % 2) + lane for lane in (0, 1, 4, 5)]
            total.value += squares[t // 2, 2 * v].value.pick(own, squares[t // 2, 2 * v + 1].value)


def tile_float(
    isa: InstructionSet, element: str, out: Value, out_stride: Value, panel: Value,
    x: Value, x_stride: Value, tokens: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """The same for a panel of f32, or of f16 as the key/value cache may be."""
    (vectors, most) = tile_shape(isa, int8=False)
    size = 4 if element == "f32" else 2
    for some_tokens, sums in _tiles(
        isa, vectors, (most, 4, 3, 2, 1), out, out_stride, tokens, start
    ):
        for column in loop(depth):
            places = [panel + (column * vectors + v) * (isa.lanes * size) for v in range(vectors)]
            values = [load_floats(isa, element, place, isa.lanes) for place in places]
            for (t, v), total in sums.items():
                total.add_product(
                    values[v], (x + some_tokens[t] * x_stride + (start + column) * 4).load(F32)
                )
