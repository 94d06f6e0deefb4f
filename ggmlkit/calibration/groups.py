"""The codes and the scale of one group of columns, for many rows at once.

Spans of columns are rounded in turn, each aiming to cancel the errors before it. That is tried with
several scales, and each row keeps the one that served it best.
"""

from typing import NamedTuple

import numpy as np

from ..quant import Array, CodedType
from ..quant.rules import ratio
from .triangles import diagonal_blocks


class Metric(NamedTuple):
    """What errors in a group's columns cost. The loss is |root . errors|^2."""

    root: Array  # lower triangular
    inverse: Array
    feedback: Array  # [column, later column]: the share of its error that the later one takes on
    costs: Array  # of what remains in each column

    @classmethod
    def each_of(cls, roots: Array, span: int) -> list["Metric"]:
        count, size, _ = roots.shape
        own = diagonal_blocks(roots, span)
        feedback = np.linalg.solve(own, roots.reshape(count, -1, span, size)).reshape(roots.shape)
        costs = np.square(own).sum(axis=2).reshape(count, size)
        fields = roots, np.linalg.inv(roots), feedback.mT, costs
        return list(map(cls, *(np.ascontiguousarray(each, np.float32) for each in fields)))

    def losses(self, errors: Array) -> Array:
        weighted = self.root @ errors
        losses: Array = np.einsum("cr,cr->r", weighted, weighted)
        return losses


def round_group(
    kind: CodedType, wanted: Array, steps: Array, offsets: Array, metric: Metric, *, compiled: bool
) -> tuple[Array, Array]:
    """The codes for `wanted` [column, row], and each row's choice among `steps` and `offsets`
    [try, row].
    """
    if compiled:
        from ..jit.kernels import feedback

        return feedback.round_group(kind, wanted, steps, offsets, metric.feedback, metric.costs)
    span = kind.layout.span
    inverses = ratio(1.0, steps)
    codes = np.empty((len(wanted), *steps.shape), np.float32)
    errors = np.empty_like(codes)
    losses = np.zeros_like(steps)
    for first in range(0, len(wanted), span):
        columns = slice(first, first + span)
        own = wanted[columns, None] - offsets
        fed = metric.feedback[:first, columns].T @ errors[:first].reshape(first, steps.size)
        aim = own + fed.reshape(span, *steps.shape)
        codes[columns] = kind.layout.nearest((aim * inverses).T, metric.costs[columns]).T
        values = codes[columns] * steps
        errors[columns] = own - values
        losses += np.square(aim - values).T.dot(metric.costs[columns]).T
    choices = losses.argmin(axis=0)
    return codes[:, choices, np.arange(len(choices))], choices
