"""The tiles of a product with many tokens, in AMX's registers: 16 tokens by a panel of 32 rows."""

from collections.abc import Iterator

from ..compiler.amx import ROW_BYTES, ROWS, Amx, Unit
from ..compiler.control import loop, when
from ..compiler.isa import InstructionSet
from ..compiler.vectors import F32, I8, I32, Value, Variable, stack_memory
from .activations import BRAIN_FLOATS, Form
from .tiles import DEPTH
from .unpacking import StoredMatrix, Weights

PANEL_ROWS = 32
LINE = 4 * PANEL_ROWS  # bytes: four of each row
HALVES = range(PANEL_ROWS // ROWS)
# The registers. Each half of the panel has its own sums and weights.
SUMS = (0, 1)
WEIGHTS = (2, 3)
X = 4
GROUPS_AT_ONCE = 8  # whose sums wait in the first-level cache to be scaled


def _token_tiles(amx: Amx, form: Form, tokens: Value) -> Iterator[tuple[Value, Value]]:
    """The first token of each, and their number."""
    for token in loop(tokens, ROWS):
        count = (tokens - token).at_most(ROWS)
        with when(token.equals(0) | (count < ROWS)):
            sums = [(count, ROW_BYTES)] * len(SUMS)
            weights = [(form.code_bytes // 4, ROW_BYTES)] * len(WEIGHTS)
            amx.configure([*sums, *weights, (count, form.code_bytes)])
        yield token, count
    amx.release()


def _add_group(amx: Amx, types: tuple[str, str], codes: Value, x: Value, x_stride: Value) -> None:
    amx.load(X, x, x_stride)
    for half in HALVES:
        amx.load(WEIGHTS[half], codes + half * ROW_BYTES, LINE)
        amx.multiply(types, SUMS[half], X, WEIGHTS[half])


def _add_scaled(
    form: Form, out: Value, is_first: Value, sums: Value, factors: Value, x: Value, groups: Value
) -> None:
    """For one token: out += the groups' integer sums, times both sides' scales."""
    total = Variable((~is_first).select(out.load(F32, PANEL_ROWS), 0))
    for number in loop(groups):
        own = form.addresses(x, number)
        products = (sums + number * (ROWS * LINE)).load(I32, PANEL_ROWS)
        if form.bias:
            products += own.offsets.load(I32)
        scales = (factors + number * LINE).load(F32, PANEL_ROWS)
        total.add_product(products.to(F32), scales * own.scales.load(F32))
        if form.bias is None:
            minimums = (factors + (DEPTH // form.group + number) * LINE).load(F32, PANEL_ROWS)
            total.add_product(minimums, own.offsets.load(F32))
    out.store(total.value)


def tile_int8(
    unit: Unit, form: Form, largest: int | None, out: Value, out_stride: Value, panel: Value,
    x: Value, x_stride: Value, tokens: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """Each group has scales of its own, so its sums leave the registers."""
    amx = unit(out)
    types = "i8", "i8" if largest is None else "u8"
    sums = stack_memory(out, GROUPS_AT_ONCE * ROWS * LINE)
    for token, count in _token_tiles(amx, form, tokens):
        for first in loop(depth // form.group, GROUPS_AT_ONCE):
            groups = (depth // form.group - first).at_most(GROUPS_AT_ONCE)
            inputs = form.addresses(x + token * x_stride, start // form.group + first).runs[0]
            for number in loop(groups):
                for half in HALVES:
                    amx.clear(SUMS[half])
                codes = panel + (first + number) * (form.group * PANEL_ROWS)
                _add_group(amx, types, codes, form.addresses(inputs, number).runs[0], x_stride)
                for half in HALVES:
                    amx.store(SUMS[half], sums + number * (ROWS * LINE) + half * ROW_BYTES, LINE)
            factors = panel + DEPTH * PANEL_ROWS + first * LINE
            is_first = (start + first).equals(0)
            for n in loop(count):
                totals = out + (token + n) * out_stride
                own = inputs + n * x_stride
                _add_scaled(form, totals, is_first, sums + n * LINE, factors, own, groups)


def stage_bf16(
    isa: InstructionSet, weights: Weights, out: Value, planes: Value, first: Value, rows: Value,
    start: Value, depth: Value,
) -> None:  # fmt: skip
    matrix = StoredMatrix(isa, weights, planes)
    for row in loop(rows):
        for column in loop(depth, BRAIN_FLOATS.group):
            source = matrix.span(first + row, start + column, BRAIN_FLOATS.group).starts[""]
            (out + row * DEPTH + 2 * column).store(source.load(I8, BRAIN_FLOATS.code_bytes))


def tile_bf16(
    unit: Unit, out: Value, out_stride: Value, panel: Value, x: Value, x_stride: Value,
    tokens: Value, start: Value, depth: Value,
) -> None:  # fmt: skip
    """The activations are rounded to bf16, as llama.cpp rounds them for such weights."""
    amx = unit(out)
    form = BRAIN_FLOATS
    for token, _ in _token_tiles(amx, form, tokens):
        places = [out + token * out_stride + half * ROW_BYTES for half in HALVES]
        for half in HALVES:
            amx.clear(SUMS[half])
            with when(start > 0):
                amx.load(SUMS[half], places[half], out_stride)
        for number in loop(depth // form.group):
            inputs = form.addresses(x + token * x_stride, start // form.group + number).runs[0]
            codes = panel + number * (form.code_bytes * PANEL_ROWS)
            _add_group(amx, ("bf16", "bf16"), codes, inputs, x_stride)
        for half in HALVES:
            amx.store(SUMS[half], places[half], out_stride)
