"""Calibration's `round_group`, with a row of the matrix in each lane."""

import math
from typing import Any

import numpy as np

from ...quant import Array, CodedType
from ..compiler.arrays import Lanes, Matrix, Vector
from ..compiler.control import loop
from ..compiler.isa import InstructionSet
from ..compiler.routines import kernel, words
from ..compiler.vectors import F32, Value, Variable, stack_memory, zeros
from . import lattices  # noqa: F401  It tells `Traced` how to search a grid
from .tracing import LANES, Traced
from .unpacking import Weights


def round_group(
    kind: CodedType, wanted: Array, steps: Array, offsets: Array, feedback: Array, costs: Array
) -> tuple[Array, Array]:
    """The arrays are contiguous float32, and their rows fill whole vectors."""
    codes = np.zeros_like(wanted)
    choices = np.zeros_like(wanted[0])
    routine = kernel(try_steps, Weights(kind))
    routine(words(codes, choices, wanted, steps, offsets, feedback, costs))
    return codes, choices.astype(np.intp)


def try_steps(
    isa: InstructionSet, target: Weights, best_codes: Matrix, choices: Vector, wanted: Matrix,
    steps: Matrix, offsets: Matrix, feedback: Matrix, costs: Vector,
) -> None:  # fmt: skip
    assert isinstance(target.storage, CodedType)
    layout: Any = target.storage.layout
    size = wanted.rows
    aims, codes = (
        Matrix(stack_memory(size, 4 * LANES * layout.group), size, size.like(LANES))
        for _ in range(2)
    )
    whole = Lanes(size.like(0), LANES)

    def try_step(rows: Lanes, step: Value, offset: Value) -> Value:
        """Fills `codes`, and returns the loss."""
        inverse = (step.apply("fabs") > 3e-39).select(1 / step, 0)
        loss = Variable(zeros(size, F32, LANES))
        for column in loop(size):
            aims[column, whole] = wanted[column, rows] - offset
        for first in loop(size, layout.span):
            columns = [first + n for n in range(layout.span)]
            scaled = Traced(isa, 1, [aims[column, whole] * inverse for column in columns])
            importance = Traced(isa, 1, [costs[column].splat(LANES) for column in columns])
            errors = []
            for column, code in zip(columns, layout.nearest(scaled, importance).vectors):
                codes[column, whole] = code
                miss = aims[column, whole] - code * step
                loss.add_product(miss * miss, costs[column])
                errors.append(wanted[column, rows] - offset - code * step)
            for later in loop(size, 1, first + layout.span):
                aim = Variable(aims[later, whole])
                for column, error in zip(columns, errors):
                    aim.add_product(error, feedback[column, later])
                aims[later, whole] = aim.value
        return loss.value

    for start in loop(wanted.width, LANES):
        rows = Lanes(start, LANES)
        least = Variable(zeros(size, F32, LANES) + math.inf)
        for number in loop(steps.rows):
            loss = try_step(rows, steps[number, rows], offsets[number, rows])
            is_best = loss < least.value
            least.value = is_best.select(loss, least.value)
            choices[rows] = is_best.select(number.to(F32).splat(LANES), choices[rows])
            for column in loop(size):
                kept = best_codes[column, rows]
                best_codes[column, rows] = is_best.select(codes[column, whole], kept)
