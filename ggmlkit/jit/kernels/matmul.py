"""The steps of a matrix product. They know no storage type: its kernels come as addresses."""

from typing import NamedTuple

from ...quant import BF16, F16
from ..compiler.amx import Unit, matrix_unit
from ..compiler.arrays import Integers, Matrix, Vector
from ..compiler.control import loop, when
from ..compiler.isa import host
from ..compiler.routines import Emitter, Routine, call, kernel
from ..compiler.vectors import Value
from ..compiler.work import Work
from . import amx_tiles, dots, tiles
from .activations import BRAIN_FLOATS, INT16, Form, Int8
from .unpacking import Weights

FEW = 16  # tokens, up to which unpacking weights into panels does not pay
BYTES_PER_PIECE = 1 << 16  # of weights, for few tokens
MOST_ROWS = 1024  # in a piece
STAGING_BYTES = 1 << 17  # for the staged rows, and as much again for the panel


class Arithmetic(NamedTuple):
    """How one kind of matrix is multiplied."""

    step: Emitter
    rows_per_piece: int
    kernels: tuple[Routine | int, ...]  # the last arguments of the step
    form: Form | None  # of the activations, unless they stay floats

    @classmethod
    def of(cls, weights: Weights, width: int, tokens: int, *, exact: bool = True) -> "Arithmetic":
        """Unless `exact`, float16 weights may meet many tokens in int16."""
        int8 = Int8.of(host(), weights) if Int8.suits(weights, width) else None
        if tokens <= FEW:
            rows = 16 * max(1, BYTES_PER_PIECE // weights.storage.bytes_for(16 * width))
            dot = kernel(dots.dot_int8 if int8 else dots.dot_float, weights, tokens > 1)
            return cls(multiply_few, min(rows, MOST_ROWS), (dot,), int8.for_dots if int8 else None)
        unit = matrix_unit()
        if unit and (int8 or (weights.storage == BF16 and width % BRAIN_FLOATS.group == 0)):
            return cls._by_amx(unit, weights, int8)
        if int8:
            return cls._in_integers(kernel(tiles.stage_int8, weights), int8.for_tiles, int8.largest)
        if not exact and weights.storage == F16 and width % INT16.group == 0 and host().pair_sum:
            return cls.in_int16(weights)
        depth = tiles.DEPTH // 4 - tiles.DEPTH // 4 % weights.storage.block
        stage = kernel(tiles.stage_float, weights)
        tile = kernel(tiles.tile_float, "f32")
        kernels = stage, kernel(tiles.transpose, 4), tile, tiles.DEPTH, depth
        rows = tiles.tile_shape(host(), int8=False)[0] * host().lanes
        return cls(multiply_many, rows, kernels, None)

    @classmethod
    def in_int16(cls, weights: Weights) -> "Arithmetic":
        return cls._in_integers(kernel(tiles.stage_int16, weights), INT16, None)

    @classmethod
    def _in_integers(cls, stage: Routine, form: Form, largest: int | None) -> "Arithmetic":
        isa = host()
        tile = kernel(tiles.tile_squares if isa.has_squares else tiles.tile_integers, form, largest)
        rows = tiles.tile_shape(isa, int8=True)[0] * isa.lanes
        return cls._in_panels(stage, tile, rows, form, unit=8 if isa.has_squares else 4)

    @classmethod
    def _by_amx(cls, unit: Unit, weights: Weights, int8: Int8 | None) -> "Arithmetic":
        if int8:
            stage = kernel(tiles.stage_int8, weights)
            tile = kernel(amx_tiles.tile_int8, unit, int8.for_tiles, int8.largest)
        else:
            stage = kernel(amx_tiles.stage_bf16, weights)
            tile = kernel(amx_tiles.tile_bf16, unit)
        form = int8.for_tiles if int8 else BRAIN_FLOATS
        return cls._in_panels(stage, tile, amx_tiles.PANEL_ROWS, form)

    @classmethod
    def _in_panels(
        cls, stage: Routine, tile: Routine, rows: int, form: Form, unit: int = 4
    ) -> "Arithmetic":
        sizes = tiles.staged_row_bytes(form), tiles.DEPTH // form.code_size
        return cls(multiply_many, rows, (stage, kernel(tiles.transpose, unit), tile, *sizes), form)


class Rows(NamedTuple):
    """Some rows of a matrix."""

    planes: Value
    first: Value
    count: Value  # type: ignore[assignment]
    width: Value


def scratch_bytes(tokens: int, lanes: int) -> int:
    return 2 * STAGING_BYTES + 4 * tokens * max(lanes, amx_tiles.PANEL_ROWS)


def _deliver(
    work: Work, out: Vector, sums: Vector, row_order: Integers, first: Value, add: bool
) -> None:
    """Sums go to the columns from `first` on, unless the rows are stored in another order."""
    with when(row_order.length > 0):
        for n in loop(sums.length):
            place = row_order[first + n]
            out[place] = sums[n] + out[place] if add else sums[n]
    with when(row_order.length.equals(0)):
        for lanes in work.across(sums.length):
            out[lanes + first] = sums[lanes] + out[lanes + first] if add else sums[lanes]


def multiply_few(
    work: Work, out: Matrix, column: Value, row_order: Integers, add: bool, planes: Value,
    rows: Value, per_piece: Value, x: Value, x_stride: Value, width: Value, dot: Value,
) -> None:  # fmt: skip
    first = work.piece * per_piece
    sums = Matrix(work.scratch, work.stop, (rows - first).at_most(per_piece))
    call(dot, sums.address, sums.stride, planes, first, sums.width, x, x_stride, sums.rows, width)
    for token in work.tokens():
        _deliver(work, out.row(token), sums.row(token), row_order, column + first, add)


def panel_sums(
    work: Work, rows: Rows, per_piece: Value, x: Value, x_stride: Value, tokens: Value,
    stage: Value, transpose: Value, tile: Value, staged_bytes: Value, depth: Value,
) -> Matrix:  # fmt: skip
    """[tokens, per_piece]: the products with some rows, which fill one panel at most."""
    staged = work.scratch
    panel = work.scratch + STAGING_BYTES
    lanes = work.isa.lanes
    sums = Matrix(work.scratch + 2 * STAGING_BYTES, tokens, per_piece)
    for start in loop(rows.width, depth):
        columns = (rows.width - start).at_most(depth)
        for row in loop(rows.count, lanes):
            call(
                stage,
                staged,
                rows.planes,
                rows.first + row,
                (rows.count - row).at_most(lanes),
                start,
                columns,
            )
            call(transpose, panel, staged, row, per_piece, staged_bytes)
        call(tile, sums.address, sums.stride, panel, x, x_stride, tokens, start, columns)
    return sums


def multiply_many(
    work: Work, out: Matrix, column: Value, row_order: Integers, add: bool, planes: Value,
    rows: Value, per_piece: Value, x: Value, x_stride: Value, width: Value, stage: Value,
    transpose: Value, tile: Value, staged_bytes: Value, depth: Value,
) -> None:  # fmt: skip
    first = work.piece * per_piece
    panel = Rows(planes, first, (rows - first).at_most(per_piece), width)
    sums = panel_sums(
        work, panel, per_piece, x, x_stride, work.stop, stage, transpose, tile, staged_bytes, depth
    )
    for token in work.tokens():
        _deliver(
            work,
            out.row(token),
            sums.row(token).part(0, panel.count),
            row_order,
            column + first,
            add,
        )
