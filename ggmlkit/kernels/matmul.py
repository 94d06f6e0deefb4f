"""The steps of a matrix product. They know no storage type: its kernels come as addresses."""

from collections.abc import Callable
from typing import NamedTuple

from ..quant import Floats
from . import products
from .compiler import ByteMatrix, IntegerMatrix, Integers, Matrix, Vector, Work, call, floats_at, inline, kernel
from .isa import host
from .products import DEPTH, Int8
from .unpacking import Weights

BYTES_PER_PIECE = 1 << 16  # of weights, for few tokens
STAGING_BYTES = 1 << 17  # for the staged rows, and as much again for the panel


class Arithmetic(NamedTuple):
    """How one kind of matrix is multiplied."""

    step: Callable[..., None]
    rows_per_piece: int
    kernels: tuple[int, ...]  # the last arguments of the step
    int8_form: tuple[int, str] | None  # the group and order of the activations, unless they stay floats

    @classmethod
    def of(cls, weights: Weights, width: int, *, many: bool) -> "Arithmetic":
        int8 = Int8.of(host(), weights) if Int8.suits(weights, width) else None
        if not many:
            rows = 16 * max(1, BYTES_PER_PIECE // weights.storage.bytes_for(16 * width))
            dot = kernel(products.dot_int8 if int8 else products.dot_float, weights)
            return cls(multiply_few, rows, (dot.address,), (int8.group, int8.halves) if int8 else None)
        if int8:
            stage, tile = products.stage_int8, kernel(products.tile_int8, int8.group, int8.signed)
            row_bytes, depth = products.staged_int8_bytes(int8.group), DEPTH
        else:
            stage, tile = products.stage_float, kernel(products.tile_float, "f32")
            row_bytes, depth = DEPTH, DEPTH // 4 - DEPTH // 4 % weights.storage.block
        kernels = (kernel(stage, weights).address, kernel(products.transpose).address, tile.address, row_bytes, depth)
        rows = products.tile_shape(host(), int8=bool(int8))[0] * host().lanes
        return cls(multiply_many, rows, (*kernels, host().lanes), (int8.group, "natural") if int8 else None)


def int8_bytes(width: int) -> int:
    """Of a row of activations: room for the finest scales, and no power of two."""
    return 2 * width + 64


def scratch_bytes(tokens: int, lanes: int) -> int:
    return 2 * STAGING_BYTES + 4 * tokens * lanes


def quantise(work: Work, out: ByteMatrix, x: Matrix, column: int, width: int, slots: int, routine: int) -> None:
    """`slots` inputs side by side, each by itself."""
    for token in range(work.first, work.stop):
        for slot in range(slots):
            result, source = out[token, slot * (out.shape[1] // slots) :], x[token, column + slot * width :]
            call(routine, result.ctypes.data, source.ctypes.data, width)


@inline
def _deliver(out: Vector, sums: Vector, places: Integers, first: int, add: int) -> None:
    """Sums go to the columns from `first` on, or to the `places` of those if rows are stored in another order."""
    if len(places):
        for n in range(len(sums)):
            place = places[first + n]
            out[place] = sums[n] + out[place] if add else sums[n]
    else:
        out = out[first:]
        for n in range(len(sums)):
            out[n] = sums[n] + out[n] if add else sums[n]


def multiply_few(
    work: Work, out: Matrix, column: int, places: Integers, add: int, planes: IntegerMatrix, rows: int,
    per_piece: int, x: int, x_stride: int, width: int, dot: int,
) -> None:  # fmt: skip
    first = work.piece * per_piece
    sums = floats_at(work.scratch, 1, min(per_piece, rows - first))[0]
    for token in range(work.first, work.stop):
        call(dot, work.scratch, planes.ctypes.data, first, len(sums), x + token * x_stride, width)
        _deliver(out[token], sums, places, column + first, add)


@inline
def panel_sums(
    scratch: int, planes: int, first: int, count: int, per_piece: int, x: int, x_stride: int, tokens: int, width: int,
    stage: int, transpose: int, tile: int, row_bytes: int, depth: int, lanes: int,
) -> Floats:  # fmt: skip
    """[tokens, per_piece]: the products with `count` rows from `first` on, which fill one panel at most."""
    staged, panel, results = scratch, scratch + STAGING_BYTES, scratch + 2 * STAGING_BYTES
    sums: Floats = floats_at(results, tokens, per_piece)
    sums.fill(0)
    for start in range(0, width, depth):
        columns = min(depth, width - start)
        for row in range(0, count, lanes):
            call(stage, staged, planes, first + row, min(lanes, count - row), start, columns)
            call(transpose, panel + 4 * row, staged, per_piece, row_bytes)
        call(tile, results, 4 * per_piece, panel, x, x_stride, tokens, width, start, columns)
    return sums


def multiply_many(
    work: Work, out: Matrix, column: int, places: Integers, add: int, planes: IntegerMatrix, rows: int,
    per_piece: int, x: int, x_stride: int, width: int,
    stage: int, transpose: int, tile: int, row_bytes: int, depth: int, lanes: int,
) -> None:  # fmt: skip
    first, tokens = work.piece * per_piece, work.stop
    count = min(per_piece, rows - first)
    sums = panel_sums(
        work.scratch, planes.ctypes.data, first, count, per_piece, x, x_stride, tokens, width,
        stage, transpose, tile, row_bytes, depth, lanes,
    )  # fmt: skip
    for token in range(tokens):
        _deliver(out[token], sums[token, :count], places, column + first, add)
