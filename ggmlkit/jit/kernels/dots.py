"""A product with few tokens, which is bound by memory: each row of weights streams past once, and
is not stored.

Several tokens are taken four at a time with two rows, so that they share their loads and their
unpacking. Each sum has the same terms in the same order whatever it is taken with, so a token's
result does not depend on the others.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from ..compiler.control import loop, round_up, sweep
from ..compiler.isa import InstructionSet
from ..compiler.vectors import F32, I8, I32, Value, Variable, zeros
from .activations import ORDERS, Addresses, Int8, span_sizes
from .unpacking import ExpandedSpan, Span, StoredMatrix, Weights, float_span_sizes

Sums = list[Variable]  # of one row, for each token


def _rows_and_tokens(
    isa: InstructionSet, several: bool, out: Value, out_stride: Value, rows: Value, tokens: Value
) -> Iterator[tuple[list[Value], list[Value], list[Sums]]]:
    """Some rows, some tokens, and their sums, which are then stored. An odd row is taken twice."""
    height = 2 if several else 1
    for first in loop(rows, height):
        some_rows = [(first + n).at_most(rows - 1) for n in range(height)]
        for token, count in sweep(tokens, (4, 1)) if several else [(tokens.like(0), 1)]:
            sums = [[Variable(zeros(out, F32, isa.lanes)) for _ in range(count)] for _ in some_rows]
            yield some_rows, [token + n for n in range(count)], sums
            for row, totals in zip(some_rows, sums):
                for n, total in enumerate(totals):
                    (out + (token + n) * out_stride + row * 4).store(total.value.sum())


def _add_minimums(isa: InstructionSet, sums: Sums, minimums: Value, offsets: list[Value]) -> None:
    lanes = round_up(minimums.lanes, isa.lanes)
    for total, place in zip(sums, offsets):
        x_sums = place.load(F32, minimums.lanes)
        for left, right in zip(
            *(side.padded(lanes).split(isa.lanes) for side in (minimums, x_sums))
        ):
            total.add_product(left, right)


def _unpacker(span: Span, int8: Int8) -> Callable[[list[int]], tuple[Value, Value | None]]:
    """It gives the wanted codes, and their signs if those are apart."""
    if int8.signs_apart:
        assert isinstance(span, ExpandedSpan)
        sizes, signs = span.sizes_and_signs()
        return lambda wanted: (sizes(wanted), signs(wanted))
    return lambda wanted: (span.codes_at(wanted, int8.lift).padded(span.isa.width), None)


def _add_int8(spans: list[Span], weights: Weights, sums: list[Sums], xs: list[Addresses]) -> None:
    isa = spans[0].isa
    int8 = Int8.in_dots(isa, weights)
    count = spans[0].count
    factors = [int8.factors(span, weights) for span in spans]
    if int8.has_minimums or int8.bias:
        for totals, (_, minimums) in zip(sums, factors):
            _add_minimums(isa, totals, minimums, [x.offsets for x in xs])
    numbers = sorted(range(count // int8.group), key=int8.for_dots.place)
    groups = (range(n * int8.group, (n + 1) * int8.group) for n in numbers)
    runs = [list(chain(*halves)) for halves in zip(*map(ORDERS[int8.dot_order], groups))]
    unpackers = [_unpacker(span, int8) for span in spans]
    for start in range(0, count // 2, isa.width):
        wanted = [run[start : start + isa.width] for run in runs]
        lane_groups = [index // int8.group for index in wanted[0][::4]]
        codes = [[unpack(half) for half in wanted] for unpack in unpackers]
        scales = [row_scales.pick(lane_groups) for row_scales, _ in factors]
        for token, x in enumerate(xs):
            halves = [(run + start).load(I8, len(wanted[0])).padded(isa.width) for run in x.runs]
            x_scales = (x.scales + start).load(F32, len(lane_groups))
            for row, totals in enumerate(sums):
                products = isa.byte_sum(zeros(x_scales, I32, isa.lanes), int8.largest)
                for (sizes, signs), half in zip(codes[row], halves):
                    products.add(sizes, half if signs is None else isa.signed(half, signs))
                totals[token].add_product(
                    products.total().to(F32), (scales[row] * x_scales).padded(isa.lanes)
                )


def dot_int8(
    isa: InstructionSet, weights: Weights, several: bool, out: Value, out_stride: Value,
    planes: Value, first: Value, rows: Value, x: Value, x_stride: Value, tokens: Value,
    width: Value,
) -> None:  # fmt: skip
    matrix = StoredMatrix(isa, weights, planes)
    form = Int8.of(isa, weights).for_dots
    for some_rows, some_tokens, sums in _rows_and_tokens(
        isa, several, out, out_stride, rows, tokens
    ):
        for column, count in sweep(width, span_sizes(weights)):
            spans = [matrix.span(first + row, column, count) for row in some_rows]
            for span in spans:
                span.prefetch()
            _add_int8(
                spans,
                weights,
                sums,
                [
                    form.addresses(x + token * x_stride, column // form.group)
                    for token in some_tokens
                ],
            )


def dot_float(
    isa: InstructionSet, weights: Weights, several: bool, out: Value, out_stride: Value,
    planes: Value, first: Value, rows: Value, x: Value, x_stride: Value, tokens: Value,
    width: Value,
) -> None:  # fmt: skip
    matrix = StoredMatrix(isa, weights, planes)
    for some_rows, some_tokens, sums in _rows_and_tokens(
        isa, several, out, out_stride, rows, tokens
    ):
        for column, count in sweep(width, float_span_sizes(isa, weights)):
            for row, totals in zip(some_rows, sums):
                span = matrix.span(first + row, column, count)
                span.prefetch()
                vectors = [
                    (start, values.lanes, values.padded(isa.lanes))
                    for start, values in span.floats()
                ]
                for token, total in zip(some_tokens, totals):
                    # apart, so that the next span need not wait for them.
                    terms = Variable(zeros(x, F32, isa.lanes))
                    for start, lanes, values in vectors:
                        activations = (x + token * x_stride + (column + start) * 4).load(F32, lanes)
                        terms.add_product(values, activations.padded(isa.lanes))
                    total.value += terms.value
