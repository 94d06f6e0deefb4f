"""The codes of one matrix, chosen so that its outputs change least.

With e a row's error and H the covariance of the inputs, the loss is e H e. Write H = F' D F, with F
lower triangular and ones on its diagonal. Then the loss is the sum over columns of D[k] (e[k] +
F[k, :k] . e[:k])^2. So columns are rounded in turn, each aiming to cancel the errors before it
(GPTQ), and D is what each column's own rounding costs.
"""

from dataclasses import dataclass

import numpy as np

from ..quant import Array, BlockType, Bytes
from ..quant.layout import Blocks, Layout
from .encoding import encode

# Columns whose errors are fed to each other one by one. Between panels it is a matrix product.
PANEL = 32
REFITTED_TOGETHER = 18  # blocks of a row


@dataclass(frozen=True)
class Covariance:
    """Its matrices are in `order`: the largest inputs first, while most others are left to make up
    for them.
    """

    order: Array
    matrix: Array  # H, with each row over its diagonal
    diagonal: Array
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
        return cls(
            order=order,
            matrix=np.ascontiguousarray(backwards[::-1, ::-1], np.float32),
            diagonal=np.diag(damped)[order].astype(np.float32),
            feedback=np.ascontiguousarray(upper.T, np.float32),
            costs=(roots**2)[np.argsort(order)],
        )


class _Grid:
    """The values that each weight can take, once its block's scales are fixed.

    Arrays are [column, row].
    """

    def __init__(self, layout: Layout, encoded: Bytes, order: Array) -> None:
        self._layout = layout
        self._order = order
        self._groups = order // layout.group
        self._codes = np.empty((len(order), len(encoded)), np.int8)
        self._take(layout.unpack(encoded))

    def _take(self, blocks: Blocks) -> None:
        ones = np.ones((*blocks.codes.shape[:2], 1), np.float32)
        rows = self._codes.shape[1]
        self._offsets = blocks._replace(codes=0 * ones).values().reshape(rows, -1).T.copy()
        self._steps = blocks._replace(codes=ones, m=None).values().reshape(rows, -1).T.copy()
        self._inverses = np.divide(
            1, self._steps, out=np.zeros_like(self._steps), where=self._steps != 0
        )
        self._blocks = blocks

    def stretch(self, factors: Array) -> Array:
        """Multiply each block's scales by its factor, as nearly as they can be stored.

        Returns the new values.
        """
        by_block = factors.T.reshape(-1, 1, 1)
        stretched = {}
        for name, dtype in self._layout.floats.items():
            stretched[name] = (
                (getattr(self._blocks, name) * by_block).astype(dtype).astype(np.float32)
            )
        self._take(self._blocks._replace(**stretched))
        values: Array = self._codes * self._steps[self._groups] + self._offsets[self._groups]
        return values

    def round(self, column: int, wanted: Array) -> Array:
        group = self._groups[column]
        codes = self._layout.nearest_codes((wanted - self._offsets[group]) * self._inverses[group])
        self._codes[column] = codes
        rounded: Array = codes * self._steps[group] + self._offsets[group]
        return rounded

    def packed(self) -> Bytes:
        codes = self._codes[np.argsort(self._order)].T.reshape(self._blocks.codes.shape)
        return self._layout.pack(self._blocks._replace(codes=codes)).reshape(
            self._codes.shape[1], -1
        )


def _panels(count: int) -> list[range]:
    return [range(start, min(count, start + PANEL)) for start in range(0, count, PANEL)]


def _feed_errors_forward(grid: _Grid, weights: Array, feedback: Array) -> Array:
    errors = np.empty_like(weights)
    for panel in _panels(len(weights)):
        first = panel.start
        wanted = weights[first : panel.stop] + feedback[first : panel.stop, :first] @ errors[:first]
        for k in panel:
            errors[k] = weights[k] - grid.round(
                k, wanted[k - first] + feedback[k, first:k] @ errors[first:k]
            )
    return errors


def _descend(grid: _Grid, weights: Array, errors: Array, matrix: Array) -> None:
    """Round each column again, now that the errors of all the others are known."""
    for panel in _panels(len(weights)):
        first = panel.start
        rows = slice(panel.start, panel.stop)
        wanted = weights[rows] - errors[rows] + matrix[rows] @ errors
        changes = np.empty_like(wanted)
        for n, k in enumerate(panel):
            error = weights[k] - grid.round(k, wanted[n] + matrix[k, first:k] @ changes[:n])
            changes[n] = error - errors[k]
            errors[k] = error


def _best_stretches(weights: Array, errors: Array, inputs: Covariance, block: int) -> Array:
    """[block, row]: the factors for the blocks' scales that lose least with these codes."""
    places = np.argsort(inputs.order).reshape(-1, block)
    rows = weights.shape[1]
    factors = np.ones((len(places), rows), np.float32)
    errors = errors.copy()
    for first in range(0, len(places), REFITTED_TOGETHER):
        some = places[first : first + REFITTED_TOGETHER]
        columns = some.ravel()
        count = len(some)
        values = weights[some] - errors[some]
        covariance = inputs.matrix[columns] * inputs.diagonal[columns, None]
        pull = np.einsum("bir,bir->rb", values, (covariance @ errors).reshape(values.shape))
        overlaps = np.empty((count, count, rows), np.float32)
        for n in range(count):
            reached = (covariance[n * block :, some[n]] @ values[n]).reshape(-1, block, rows)
            overlaps[n, n:] = overlaps[n:, n] = np.einsum("bir,bir->br", values[n:], reached)
        own = np.diag_indices(count)
        # A block of zeros stays as it is.
        overlaps[own] = np.where(overlaps[own] > 0, overlaps[own] * 1.0001, 1)
        gains = np.linalg.solve(overlaps.transpose(2, 0, 1), pull[..., None])[..., 0].T
        factors[first : first + count] += gains
        errors[some] -= values * gains[:, None]
    return factors


def round_rows(kind: BlockType, rows: Array, inputs: Covariance, *, compiled: bool) -> Bytes:
    fitted = encode(kind, rows, inputs.costs, compiled=compiled)
    grid = _Grid(kind.layout, fitted, inputs.order)
    weights = np.ascontiguousarray(rows.T[inputs.order])
    errors = _feed_errors_forward(grid, weights, inputs.feedback)
    _descend(grid, weights, errors, inputs.matrix)
    if kind.bits < 8 and not kind.layout.has_exponents:
        errors = weights - grid.stretch(_best_stretches(weights, errors, inputs, kind.block))
        _descend(grid, weights, errors, inputs.matrix)
    return grid.packed()
