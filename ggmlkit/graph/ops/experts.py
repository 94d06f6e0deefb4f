"""A mixture of experts. A token's row has one slot for each expert that it chose."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...checkpoint.stacks import matrix_of
from ...quant import Array, Floats
from ..batch import Batch
from .basic import Node, Product, times_transpose


def _chosen(route: Array) -> Array:
    return route[:, : route.shape[1] // 2].astype(int)


def by_expert(route: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each expert that was chosen, the tokens that chose it, and the slots in which they did."""
    chosen = _chosen(route)
    for expert in np.unique(chosen).tolist():
        tokens, slots = np.nonzero(chosen == expert)
        yield expert, tokens, slots


@dataclass(eq=False)
class Route(Node):
    """The numbers of the `used` experts with the highest logits, and then their shares.

    The shares are a softmax, times each expert's gain. It is over the chosen experts if it is
    `normalised`, and otherwise over all.
    """

    logits: Node
    used: int
    normalised: bool
    gains: Floats

    def _width(self) -> int:
        assert self.used <= self.logits.width == len(self.gains)
        return 2 * self.used

    def formula(self, batch: Batch, logits: Array) -> Array:
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : self.used]
        kept = np.take_along_axis(odds, chosen, axis=1)
        competing = kept if self.normalised else odds
        shares = kept / competing.sum(axis=1, keepdims=True) * self.gains[chosen]
        return np.concatenate([chosen, shares], axis=1, dtype=np.float32)


@dataclass(eq=False)
class ExpertMatMul(Product):
    """The products with the chosen matrices of [experts, out, in], each in its slot.

    x is one input for them all, or has slots too.
    """

    route: Node

    @property
    def used(self) -> int:
        return self.route.width // 2

    @property
    def slots_in(self) -> int:
        return self.x.width // self.weight.width

    def _width(self) -> int:
        assert self.x.width in (self.weight.width, self.used * self.weight.width)
        return self.used * self.weight.shape[1]

    def rows_for(self, x: Array, tokens: Array, slots: Array) -> Array:
        """What an expert is given by the tokens that chose it, in those slots."""
        by_slot = x.reshape(len(x), self.slots_in, self.weight.width)
        rows: Array = by_slot[tokens, slots % self.slots_in]
        return rows

    def multiply(self, x: Array, route: Array, out: Array) -> Array:
        results = out.reshape(len(x), self.used, self.weight.shape[1])
        for expert, tokens, slots in by_expert(route):
            rows = self.rows_for(x, tokens, slots)
            results[tokens, slots] = times_transpose(rows, matrix_of(self.weight, expert))
        return out

    def formula(self, batch: Batch, x: Array, route: Array) -> Array:
        return self.multiply(x, route, np.empty((len(x), self.width), np.float32))


@dataclass(eq=False)
class ExpertBias(Node):
    """Each slot plus its expert's row."""

    x: Node
    route: Node
    biases: Floats

    def formula(self, batch: Batch, x: Array, route: Array) -> Array:
        total: Array = x + self.biases[_chosen(route)].reshape(x.shape)
        return total


@dataclass(eq=False)
class Combine(Node):
    """The sum of the slots, each times its share."""

    x: Node
    route: Node

    def _width(self) -> int:
        return self.x.width // (self.route.width // 2)

    def formula(self, batch: Batch, x: Array, route: Array) -> Array:
        shares = route[:, route.shape[1] // 2 :]
        total: Array = np.einsum("ts,tsw->tw", shares, x.reshape(*shares.shape, self.width))
        return total
