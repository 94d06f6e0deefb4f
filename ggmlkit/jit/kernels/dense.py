"""Products of two arrays of float32, on the calling thread, by the tiles that models run on.

Calibration is mostly these. In int16 they are twice as fast, and lose a ten-thousandth.
"""

from typing import Any

import numpy as np

from ...quant import F32 as FLOATS
from ...quant import Array
from ..compiler.arrays import Vector
from ..compiler.control import ceil_div, loop, round_up, sweep
from ..compiler.isa import InstructionSet, host
from ..compiler.routines import call, kernel, link, words
from ..compiler.vectors import F32, Value, stack_memory, table_of, transposed
from ..runtime.program import aligned_empty
from . import tiles
from .activations import INT16, quantise_row, row_bytes
from .matmul import Arithmetic
from .panels import panel_lanes
from .unpacking import Weights

FLOAT_DEPTH = 112  # columns of a panel, which then fits the first-level cache
STAGED = tiles.staged_row_bytes(INT16)
INT16_DEPTH = tiles.DEPTH // INT16.code_size
ROWS_TOGETHER = 516  # that meet each panel while it is in the cache. A whole number of tiles


def _place(array: Array) -> tuple[int, int]:
    return array.ctypes.data, array.strides[0]


def _by_rows(array: Array) -> Array:
    """The same values, with each row's side by side."""
    if array.strides[1] == 4:
        return array
    if array.strides[0] != 4:
        return np.ascontiguousarray(array)
    out = np.empty(array.shape, np.float32)
    kernel(turn)(words(*_place(out), *_place(array.T), *array.T.shape))
    return out


def _in_whole_groups(array: Array) -> Array:
    missing = -array.shape[1] % INT16.group
    return np.pad(_by_rows(array), [(0, 0), (0, missing)]) if missing else _by_rows(array)


def _run(emit: Any, helpers: list[Any], *arguments: Any) -> None:
    link(helpers)
    kernel(emit)(words(*arguments, *helpers))


def float_product(left: Array, right: Array) -> Array:
    left, right = _by_rows(left), _by_rows(right)
    depth, width = right.shape
    out = aligned_empty((len(left), round_up(width, panel_lanes(host()))))
    places = (*_place(out), *_place(left), *_place(right))
    _run(multiply_floats, [kernel(tiles.tile_float, "f32")], *places, len(left), depth, width)
    return out[:, :width]


class Int16Panels:
    """The right side of a product, ready for any number of left sides."""

    def __init__(self, right: Array) -> None:
        rows = _in_whole_groups(right.T)
        way = Arithmetic.in_int16(Weights(FLOATS))
        stage, transpose, self._tile, *_ = way.kernels
        self._width, depth = rows.shape
        self._lanes = way.rows_per_piece
        counts = ceil_div(self._width, self._lanes), ceil_div(depth, INT16_DEPTH)
        self._panels = aligned_empty((*counts, self._lanes * STAGED), np.uint8)
        _run(fill_panels, [stage, transpose], self._panels.ctypes.data, *_place(rows), *rows.shape)

    def times(self, left: Array, columns: int | None = None) -> Array:
        """left . right, or its first `columns`."""
        left = _in_whole_groups(left)
        width = self._width if columns is None else columns
        out = aligned_empty((len(left), round_up(width, self._lanes)))
        stride = row_bytes(left.shape[1], INT16.code_size)
        codes = aligned_empty((min(len(left), ROWS_TOGETHER), stride), np.uint8)
        places = (*_place(out), *_place(left), self._panels.ctypes.data, codes)
        _run(multiply_int16, [self._tile], *places, *left.shape, width)
        return out[:, :width]


def turn(
    isa: InstructionSet, out: Value, out_stride: Value, source: Value, stride: Value, rows: Value,
    columns: Value,
) -> None:  # fmt: skip
    for top, height in sweep(rows, (isa.lanes, 1)):
        for left, width in sweep(columns, dict.fromkeys((height, 1))):
            starts = (source + (top + n) * stride + left * 4 for n in range(height))
            square = [start.load(F32, width) for start in starts]
            if width == height:
                for n, column in enumerate(transposed(square)):
                    (out + (left + n) * out_stride + top * 4).store(column)
            else:
                for n, value in enumerate(square):
                    (out + left * out_stride + (top + n) * 4).store(value)


def multiply_floats(
    isa: InstructionSet, out: Value, out_stride: Value, left: Value, left_stride: Value,
    right: Value, right_stride: Value, rows: Value, depth: Value, width: Value, tile: Value,
) -> None:  # fmt: skip
    lanes = panel_lanes(isa)
    panel = stack_memory(out, FLOAT_DEPTH * lanes * 4)
    Vector(panel, out.like(FLOAT_DEPTH * lanes)).fill(isa, 0)
    for first in loop(width, lanes):
        count = (width - first).at_most(lanes)
        for start in loop(depth, FLOAT_DEPTH):
            some = (depth - start).at_most(FLOAT_DEPTH)
            for n in loop(some):
                line = Vector(right + (start + n) * right_stride + first * 4, count)
                Vector(panel + n * lanes * 4, count).copy_from(isa, line)
            call(tile, out + first * 4, out_stride, panel, left, left_stride, rows, start, some)


def fill_panels(
    isa: InstructionSet, panels: Value, source: Value, stride: Value, rows: Value, depth: Value,
    stage: Value, transpose: Value,
) -> None:  # fmt: skip
    lanes = tiles.tile_shape(isa, int8=True)[0] * isa.lanes
    staged = stack_memory(panels, isa.lanes * STAGED)
    planes = table_of([source, stride])
    for row in loop(rows, isa.lanes):
        count = (rows - row).at_most(isa.lanes)
        for start in loop(depth, INT16_DEPTH):
            number = row // lanes * ceil_div(depth, INT16_DEPTH) + start // INT16_DEPTH
            call(stage, staged, planes, row, count, start, (depth - start).at_most(INT16_DEPTH))
            panel = panels + number * lanes * STAGED
            call(transpose, panel, staged, row % lanes, row.like(lanes), row.like(STAGED))


def multiply_int16(
    isa: InstructionSet, out: Value, out_stride: Value, left: Value, left_stride: Value,
    panels: Value, codes: Value, together: Value, codes_stride: Value, rows: Value, depth: Value,
    width: Value, tile: Value,
) -> None:  # fmt: skip
    lanes = tiles.tile_shape(isa, int8=True)[0] * isa.lanes
    for top in loop(rows, together):
        count = (rows - top).at_most(together)
        for row in loop(count):
            values = Vector(left + (top + row) * left_stride, depth)
            quantise_row(INT16, codes + row * codes_stride, values)
        for first in loop(width, lanes):
            sums = out + top * out_stride + first * 4
            for start in loop(depth, INT16_DEPTH):
                number = first // lanes * ceil_div(depth, INT16_DEPTH) + start // INT16_DEPTH
                panel = panels + number * lanes * STAGED
                some = (depth - start).at_most(INT16_DEPTH)
                call(tile, sums, out_stride, panel, codes, codes_stride, count, start, some)
