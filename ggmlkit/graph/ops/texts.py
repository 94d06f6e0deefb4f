"""The ops of a batch in which several whole texts lie end to end, with no padding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...checkpoint import Tensor
from ...quant import Array
from ..batch import COUNTS, POSITIONS, Batch
from .basic import Gradients, Node

MAX = "max"


class Texts(NamedTuple):
    starts: Array
    lengths: Array
    positions: Array  # of each token, in its text
    counts: Array  # 1 for each token that is pooled

    @classmethod
    def of(cls, batch: Batch) -> "Texts":
        positions = batch.numbers(POSITIONS)
        starts = np.flatnonzero(positions == 0)
        lengths = np.diff(starts, append=len(positions))
        return cls(starts, lengths, positions, batch.numbers(COUNTS, 1))

    def spread(self, values: Array) -> Array:
        """Each text's value, for each of its tokens."""
        return np.repeat(values, self.lengths, axis=0)

    def reduced(self, how: np.ufunc, values: Array) -> Array:
        """Over each text, for each of its tokens."""
        return self.spread(how.reduceat(values, self.starts, axis=0))

    def shares(self, weights: Array, power: float = 1) -> Array:
        counted = weights * self.counts
        shares: Array = counted / np.maximum(self.reduced(np.add, counted), 1) ** power
        return shares

    def is_last_by(self, order: Array) -> Array:
        """Of the tokens that count."""
        ranks = (order - order.min() + 1) * self.counts
        is_last: Array = (ranks == self.reduced(np.maximum, ranks)) & (ranks > 0)
        return is_last


# The poolings that are weighted sums, by sentence-transformers' names, and each token's weight.
WEIGHTS: dict[str, Callable[[Texts], Array]] = {
    "mean": lambda texts: texts.shares(texts.counts),
    "mean_sqrt_len_tokens": lambda texts: texts.shares(texts.counts, 0.5),
    "weightedmean": lambda texts: texts.shares(texts.positions + 1),
    "cls": lambda texts: texts.is_last_by(-texts.positions),
    "lasttoken": lambda texts: texts.is_last_by(texts.positions),
}
POOLINGS = (*WEIGHTS, MAX)


@dataclass(eq=False)
class Lookup(Node):
    """The row of a table for each token's position, or its type."""

    needs_every_token = True
    table: Tensor
    name: str  # of that input

    def _width(self) -> int:
        return self.table.width

    def formula(self, batch: Batch) -> Array:
        numbers = batch.numbers(self.name)
        rows: Array = self.table.rows(0, int(numbers.max()) + 1)[numbers]
        return rows.astype(np.float32, copy=False)


@dataclass(eq=False)
class TextBounds(Node):
    """The `bounds` of an attention that stays within each text."""

    needs_every_token = True
    looks_ahead: bool
    reach: int | None = None  # to either side

    def _width(self) -> int:
        return 2

    def formula(self, batch: Batch) -> Array:
        texts = Texts.of(batch)
        reach = len(batch) if self.reach is None else self.reach
        following = texts.spread(texts.lengths) - 1 - texts.positions
        behind = np.minimum(texts.positions, reach)
        ahead = np.minimum(following, reach if self.looks_ahead else 0)
        places = np.arange(len(batch))
        return np.stack([places - behind, places + ahead], axis=1, dtype=np.float32)


@dataclass(eq=False)
class PoolTexts(Node):
    """One row for each text, which all its tokens get. Where no token counts, it is zeros."""

    needs_every_token = True
    x: Node
    mode: str

    def _weights(self, texts: Texts, x: Array) -> Array:
        if self.mode != MAX:
            return WEIGHTS[self.mode](texts).astype(np.float32)[:, None]
        counted = np.where(texts.counts[:, None], x, -np.inf)
        is_largest = x == texts.reduced(np.maximum, counted)
        shares: Array = is_largest / np.maximum(texts.reduced(np.add, is_largest * 1), 1)
        return shares.astype(np.float32)

    def formula(self, batch: Batch, x: Array) -> Array:
        texts = Texts.of(batch)
        return texts.reduced(np.add, self._weights(texts, x) * x)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        texts = Texts.of(batch)
        yield self.x, self._weights(texts, x) * texts.reduced(np.add, g)
