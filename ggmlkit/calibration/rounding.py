"""The codes of some rows of a matrix, chosen so that their outputs change least.

With e a row's error and H the covariance of the inputs, the loss is e H e. Write H = R' R, with R
lower triangular. Then the loss is |R e|^2, whose term k holds only the errors up to column k. So
groups of columns are rounded in turn, each aiming to cancel the errors before it (GPTQ).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..quant import Array, Bytes, CodedType
from ..quant.layout import Blocks
from .candidates import candidates, steps_and_offsets
from .encoding import encode
from .groups import Metric, round_group
from .products import exact
from .triangles import diagonal_blocks, root, small_root

LANES = 16  # rows that a kernel takes at a time
REFITTED_TOGETHER = 18  # blocks of a row
FINEST_STRETCHED = 8  # bits. Beyond them, float16 scales are too coarse to gain by it


class Search(NamedTuple):
    tries: int  # scales on each side of a group's own
    passes: int  # that round each group again, once the errors of all the others are known


@dataclass(frozen=True)
class Covariance:
    """Its matrices are in `order`: the largest inputs first, while most others are left to make up
    for them. A group stays together, and so does a span.
    """

    order: Array
    matrix: Array  # H
    root: Array  # R
    in_turn: list[Metric]  # for each group, while the later ones are still free
    alone: list[Metric]  # and while all the others are fixed

    @classmethod
    def of(cls, damped: Array, group: int, span: int, threads: int = 1) -> "Covariance":
        energies = np.diag(damped).reshape(-1, group // span, span).sum(axis=2)
        groups = np.argsort(-energies.sum(axis=1), kind="stable")
        spans = np.argsort(-energies[groups], axis=1, kind="stable")
        starts = groups[:, None] * group + spans * span
        order = (starts[..., None] + np.arange(span)).ravel()
        matrix = damped.take(order, 0).take(order, 1)
        lower = root(matrix, threads)
        in_turn = Metric.each_of(diagonal_blocks(lower, group), span)
        alone = Metric.each_of(small_root(diagonal_blocks(matrix, group)), span)
        return cls(order, matrix, lower, in_turn, alone)

    @property
    def costs(self) -> Array:
        """Of each column's own rounding, in the columns' own order."""
        return np.concatenate([metric.costs for metric in self.in_turn])[np.argsort(self.order)]


class _Rows:
    """Arrays are [column, row], with the columns in the covariance's order."""

    def __init__(self, kind: CodedType, rows: Array, inputs: Covariance, compiled: bool) -> None:
        self._kind = kind
        self._inputs = inputs
        self._compiled = compiled
        self._weights = np.ascontiguousarray(rows.T[inputs.order])
        self._errors = np.empty_like(self._weights)
        fitted = kind.layout.unpack(encode(kind, rows, inputs.costs, compiled=compiled))
        self._codes = np.zeros(self._weights.shape, fitted.codes.dtype)
        self._shape = fitted.codes.shape
        # Each field of scales is [block, group or 1, row].
        self._fields = {
            name: field.reshape(len(rows), -1, field.shape[1]).transpose(1, 2, 0).astype("f4", "C")
            for name, field in fitted._asdict().items()
            if name != "codes" and field is not None
        }

    def _groups(self) -> list[slice]:
        size = self._kind.layout.group
        return [slice(start, start + size) for start in range(0, len(self._weights), size)]

    def _scales_at(self, columns: slice) -> dict[str, Array]:
        """Views of a group's fields."""
        block, within = divmod(self._inputs.order[columns.start], self._kind.block)
        group = within // self._kind.layout.group
        return {name: field[block, group % field.shape[1]] for name, field in self._fields.items()}

    def _round(
        self, columns: slice, wanted: Array, metric: Metric, tries: int, *, if_better: bool = False
    ) -> None:
        own = self._scales_at(columns)
        varied = candidates(self._kind, own, tries)
        steps, offsets = steps_and_offsets(own | varied)
        codes, choices = round_group(
            self._kind, wanted, steps, offsets, metric, compiled=self._compiled
        )
        chosen = choices, np.arange(len(choices))
        values = codes * steps[chosen] + offsets[chosen]
        is_taken = np.ones(len(choices), bool)
        if if_better:
            earlier = self._weights[columns] - self._errors[columns]
            is_taken = metric.losses(wanted - values) < metric.losses(wanted - earlier)
        for name, field in varied.items():
            np.copyto(own[name], field[chosen], where=is_taken)
        np.copyto(self._codes[columns], codes, "unsafe", is_taken)
        np.copyto(self._errors[columns], self._weights[columns] - values, where=is_taken)

    def feed_errors_forward(self, tries: int) -> None:
        for columns, metric in zip(self._groups(), self._inputs.in_turn):
            earlier = slice(columns.start)
            pull = exact(self._inputs.root[columns, earlier], self._errors[earlier])
            self._round(columns, self._weights[columns] + metric.inverse @ pull, metric, tries)

    def descend(self, tries: int) -> None:
        for columns, metric in zip(self._groups(), self._inputs.alone):
            pull = exact(self._inputs.matrix[columns], self._errors)
            values = self._weights[columns] - self._errors[columns]
            wanted = values + metric.inverse @ (metric.inverse.T @ pull)
            self._round(columns, wanted, metric, tries, if_better=True)

    def stretch(self) -> None:
        """Fit each block's scales to its codes, as nearly as they can be stored."""
        if "scales" in self._fields:  # so many groups share d that it would gain nothing
            return
        block = self._kind.block
        factors = _best_stretches(self._weights, self._errors, self._inputs, block)
        for name in self._fields.keys() & {"d", "m"}:
            self._fields[name] = self._kind.layout.as_stored(self._fields[name] * factors[:, None])
        values = self.blocks().values().reshape(self._weights.shape[::-1])
        self._errors = self._weights - values.T[self._inputs.order]

    def blocks(self) -> Blocks:
        codes = self._codes[np.argsort(self._inputs.order)].T.reshape(self._shape)
        fields = {
            name: field.transpose(2, 0, 1).reshape(len(codes), -1, 1)
            for name, field in self._fields.items()
        }
        return Blocks(codes, **fields)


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
        covariance = inputs.matrix[columns]
        pull = np.einsum("bir,bir->rb", values, exact(covariance, errors).reshape(values.shape))
        overlaps = np.empty((count, count, rows), np.float32)
        for n in range(count):
            reached = exact(covariance[n * block :, some[n]], values[n]).reshape(-1, block, rows)
            overlaps[n, n:] = overlaps[n:, n] = np.einsum("bir,bir->br", values[n:], reached)
        own = np.diag_indices(count)
        # A block of zeros stays as it is.
        overlaps[own] = np.where(overlaps[own] > 0, overlaps[own] * 1.0001, 1)
        gains = np.linalg.solve(overlaps.transpose(2, 0, 1), pull[..., None])[..., 0].T
        factors[first : first + count] += gains
        errors[some] -= values * gains[:, None]
    return factors


def can_stretch(kind: CodedType) -> bool:
    return kind.bits < FINEST_STRETCHED and not kind.layout.has_exponents


def round_rows(
    kind: CodedType, rows: Array, inputs: Covariance, search: Search, *, compiled: bool
) -> Bytes:
    rounded = _Rows(kind, np.pad(rows, [(0, -len(rows) % LANES), (0, 0)]), inputs, compiled)
    rounded.feed_errors_forward(search.tries)
    for _ in range(search.passes):
        rounded.descend(search.tries)
        if can_stretch(kind):
            rounded.stretch()
    blocks = kind.layout.pack(rounded.blocks())
    return blocks.reshape(-1, kind.bytes_for(rows.shape[1]))[: len(rows)]
