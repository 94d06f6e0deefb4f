"""The steps of a mixture of experts. A token's row has one slot for each expert that it chose."""

from collections.abc import Iterator

from ..compiler.arrays import Integers, Lanes, Matrix
from ..compiler.control import ceil_div, loop, when
from ..compiler.routines import call
from ..compiler.vectors import F32, I64, Value, Variable, zeros
from ..compiler.work import Work
from .activations import row_bytes
from .matmul import STAGING_BYTES, Rows, panel_sums

ROWS = 512  # of one expert, that a task multiplies by the tokens which it has gathered


def scratch_bytes(tokens: int, width: int) -> int:
    """For the gathered tokens, and for where the results of each go."""
    return tokens * (max(4 * width, row_bytes(width, code_size=2)) + 8)


def _by_expert(work: Work, routes: Matrix, table: Matrix) -> Iterator[tuple[Value, Lanes, Value]]:
    """Each token, some columns of its slots, and what the slot's expert has for them."""
    for token in work.tokens():
        for slot in loop(routes.width // 2):
            for n in work.across(table.width):
                yield token, n + slot * table.width, table[routes[token, slot].to(I64), n]


def add_biases(work: Work, out: Matrix, x: Matrix, routes: Matrix, biases: Matrix) -> None:
    for token, n, bias in _by_expert(work, routes, biases):
        out[token, n] = x[token, n] + bias


def multiply_by_gains(work: Work, out: Matrix, x: Matrix, routes: Matrix, gains: Matrix) -> None:
    for token, n, gain in _by_expert(work, routes, gains):
        out[token, n] = x[token, n] * gain


def deal(work: Work, out: Matrix, x: Matrix, routes: Matrix) -> None:
    used = routes.width // 2
    for token in work.tokens():
        for slot in loop(used):
            for n in work.across(x.width):
                out[token, n + slot * x.width] = x[token, n] * routes[token, used + slot]


def combine(work: Work, out: Matrix, x: Matrix, routes: Matrix) -> None:
    used = routes.width // 2
    for token, n in work.cells(out):
        total = Variable(zeros(used, F32, n.count))
        for slot in loop(used):
            total.add_product(x[token, n + slot * out.width], routes[token, used + slot])
        out[token, n] = total.value


def multiply_chosen(
    work: Work, out: Matrix, routes: Matrix, planes: Integers, x: Matrix, slots: Value,
    width: Value, per_piece: Value, dot: Value,
) -> None:  # fmt: skip
    """A piece is some rows of one slot. Only the chosen experts are read."""
    rows = out.width // (routes.width // 2)
    one = width.like(1)
    pieces = ceil_div(rows, per_piece)
    slot = work.piece // pieces
    first = work.piece % pieces * per_piece
    for token in work.tokens():
        source = x.row(token).address + slot % slots * (x.stride // slots)
        result = out.row(token).part(slot * rows + first, (rows - first).at_most(per_piece))
        matrix = planes[routes[token, slot].to(I64)]
        call(
            dot,
            result.address,
            out.stride,
            matrix,
            first,
            result.length,
            source,
            x.stride,
            one,
            width,
        )


def _gather(
    work: Work, gathered: Matrix, expert: Value, routes: Matrix, x: Matrix, slots: Value
) -> Integers:
    """Copy the inputs of the tokens that chose an expert.

    Returns the place of each among all the tokens' slots.
    """
    used = routes.width // 2
    count = Variable(expert.like(0))
    for token in work.tokens():
        for slot in loop(used):
            with when(routes[token, slot].to(I64).equals(expert)):
                source = x.row(token).part(slot % slots * gathered.width, gathered.width)
                gathered.row(count.value).copy_from(work.isa, source)
                (gathered.end + 8 * count.value).store(token * used + slot)
                count.value += 1
    return Integers(gathered.end, count.value)


def multiply_gathered(
    work: Work, out: Matrix, routes: Matrix, planes: Integers, x: Matrix, slots: Value,
    width: Value, per_piece: Value, stage: Value, transpose: Value, tile: Value,
    staged_bytes: Value, depth: Value,
) -> None:  # fmt: skip
    """A piece is some rows of one expert, unpacked once for all the tokens that chose it."""
    rows = out.width // (routes.width // 2)
    pieces = ceil_div(rows, ROWS)
    expert = work.piece // pieces
    start = work.piece % pieces * ROWS
    gathered = Matrix(
        work.scratch + 2 * STAGING_BYTES + 4 * work.stop * per_piece, work.stop, x.width // slots
    )
    slots_out = _gather(work, gathered, expert, routes, x, slots)
    with when(slots_out.length > 0):
        for first in loop(rows.at_most(start + ROWS), per_piece, start):
            panel = Rows(planes[expert], first, (rows - first).at_most(per_piece), width)
            inputs = (gathered.address, gathered.stride, slots_out.length)
            kernels = (stage, transpose, tile)
            sums = panel_sums(work, panel, per_piece, *inputs, *kernels, staged_bytes, depth)
            for n in loop(slots_out.length):
                out.row(0).part(slots_out[n] * rows + first, panel.count).copy_from(
                    work.isa, sums.row(n)
                )
