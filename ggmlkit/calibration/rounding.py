"""The codes of one matrix, chosen so that its outputs change least.

With e a row's error and H the covariance of the inputs, the loss is e H e. Write H = F' D F, with F lower triangular
and ones on its diagonal. Then the loss is the sum over columns of D[k] (e[k] + F[k, :k] . e[:k])^2. So columns are
rounded in turn, each aiming to cancel the errors before it (GPTQ), and D is what each column's own rounding costs.
"""

from dataclasses import dataclass

import numpy as np

from ..quant import Array, BlockType, Bytes
from ..quant.layout import Layout
from .encoding import encode

PANEL = 32  # columns whose errors are fed to each other one by one. Between panels it is a matrix product


@dataclass(frozen=True)
class Covariance:
    """Its matrices are in `order`: the largest inputs first, while most others are left to make up for them."""

    order: Array
    matrix: Array  # H, with each row over its diagonal
    feedback: Array  # F
    costs: Array  # D, in the columns' own order

    @classmethod
    def of(cls, damped: Array) -> "Covariance":
        order = np.argsort(-np.diag(damped), kind="stable")
        backwards = damped[np.ix_(order[::-1], order[::-1])]
        upper = np.linalg.cholesky(backwards)[::-1, ::-1]
        roots = np.diag(upper).copy()
        upper /= roots
        backwards /= np.diag(backwards).copy()[:, None]
        matrix, feedback = (np.ascontiguousarray(each, np.float32) for each in (backwards[::-1, ::-1], upper.T))
        return cls(order, matrix, feedback, (roots**2)[np.argsort(order)])


class _Grid:
    """The values that each weight can take, once its block's scales are fixed. Arrays are [column, row]."""

    def __init__(self, layout: Layout, encoded: Bytes, scales: Array, order: Array) -> None:
        self._layout, self._scales, self._order = layout, scales[order], order
        self._blocks, self._groups = layout.unpack(encoded), order // layout.group
        ones = np.ones((*self._blocks.codes.shape[:2], 1), np.float32)
        offsets = self._blocks._replace(codes=0 * ones).values()
        steps = self._blocks._replace(codes=ones, m=None).values()
        self._offsets, self._steps = (each.reshape(len(encoded), -1).T.copy() for each in (offsets, steps))
        self._inverses = np.divide(1, self._steps, out=np.zeros_like(self._steps), where=self._steps != 0)
        self._codes = np.empty((len(order), len(encoded)), np.int8)

    def round(self, column: int, wanted: Array) -> Array:
        group, scale = self._groups[column], self._scales[column]
        codes = self._layout.nearest_codes((wanted * scale - self._offsets[group]) * self._inverses[group])
        self._codes[column] = codes
        rounded: Array = (codes * self._steps[group] + self._offsets[group]) / scale
        return rounded

    def packed(self) -> Bytes:
        codes = self._codes[np.argsort(self._order)].T.reshape(self._blocks.codes.shape)
        return self._layout.pack(self._blocks._replace(codes=codes)).reshape(self._codes.shape[1], -1)


def _panels(count: int) -> list[range]:
    return [range(start, min(count, start + PANEL)) for start in range(0, count, PANEL)]


def _feed_errors_forward(grid: _Grid, weights: Array, feedback: Array) -> Array:
    errors = np.empty_like(weights)
    for panel in _panels(len(weights)):
        first = panel.start
        wanted = weights[first : panel.stop] + feedback[first : panel.stop, :first] @ errors[:first]
        for k in panel:
            errors[k] = weights[k] - grid.round(k, wanted[k - first] + feedback[k, first:k] @ errors[first:k])
    return errors


def _descend(grid: _Grid, weights: Array, errors: Array, matrix: Array) -> None:
    """Round each column again, now that the errors of all the others are known."""
    for panel in _panels(len(weights)):
        first, rows = panel.start, slice(panel.start, panel.stop)
        wanted = weights[rows] - errors[rows] + matrix[rows] @ errors
        changes = np.empty_like(wanted)
        for n, k in enumerate(panel):
            error = weights[k] - grid.round(k, wanted[n] + matrix[k, first:k] @ changes[:n])
            changes[n], errors[k] = error - errors[k], error


def round_rows(kind: BlockType, rows: Array, inputs: Covariance, scales: Array, *, compiled: bool) -> Bytes:
    """The blocks of `rows * scales`."""
    fitted = encode(kind, rows * scales, inputs.costs / scales**2, compiled=compiled)
    grid = _Grid(kind.layout, fitted, scales, inputs.order)
    weights = np.ascontiguousarray(rows.T[inputs.order])
    errors = _feed_errors_forward(grid, weights, inputs.feedback)
    _descend(grid, weights, errors, inputs.matrix)
    return grid.packed()
