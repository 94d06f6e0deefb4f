"""A mixture of experts. A token's row has one slot for each expert that it chose."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ...checkpoint.stacks import matrix_of
from ...quant import Array, Floats
from ..batch import Batch
from .activations import sigmoid, sigmoid_slope, softmax, softmax_gradient
from .basic import Gradients, Node, Product, times_matrix, times_transpose


def _chosen(route: Array) -> Array:
    return route[:, : route.shape[1] // 2].astype(int)


def _at_shares(g: Array) -> Array:
    """The gradient at a route. Its choices have none."""
    return np.concatenate([np.zeros_like(g), g], axis=1)


def by_expert(route: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each expert that was chosen, the tokens that chose it, and the slots in which they did."""
    chosen = _chosen(route)
    for expert in np.unique(chosen).tolist():
        tokens, slots = np.nonzero(chosen == expert)
        yield expert, tokens, slots


@dataclass(eq=False)
class Route(Node):
    """The numbers of the `used` experts with the highest scores, and then their shares.

    A share is an expert's score times its gain. The chosen scores may first be `normalised`.
    """

    logits: Node
    used: int
    normalised: bool
    gains: Floats
    sigmoid: bool = False  # of each logit gives its score, and not a softmax of them all
    biases: Floats | None = None  # of the scores, for the choice alone
    # The choice is among the groups of experts whose two best scores have the highest sum.
    groups: int = 1
    used_groups: int = 1

    def _width(self) -> int:
        assert self.logits.width == len(self.gains) and self.logits.width % self.groups == 0
        assert self.used <= self.logits.width // self.groups * self.used_groups
        return 2 * self.used

    def _scores(self, logits: Array) -> Array:
        return sigmoid(logits) if self.sigmoid else softmax(logits)

    def _in_best_groups(self, merits: Array) -> Array:
        by_group = merits.reshape(len(merits), self.groups, self.logits.width // self.groups)
        strengths = np.sort(by_group, axis=2)[..., -2:].sum(axis=2)
        ranks = np.argsort(-strengths, axis=1, kind="stable").argsort(axis=1)
        is_used = ranks[..., None] < self.used_groups
        return np.where(is_used, by_group, -np.inf).reshape(merits.shape)

    def formula(self, batch: Batch, logits: Array) -> Array:
        scores = self._scores(logits)
        merits = scores if self.biases is None else scores + self.biases
        if self.used_groups < self.groups:
            merits = self._in_best_groups(merits)
        elif self.biases is None:
            merits = logits  # which keep their order where scores round alike
        chosen = np.argsort(-merits, axis=1, kind="stable")[:, : self.used]
        shares = np.take_along_axis(scores, chosen, axis=1)
        if self.normalised:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        return np.concatenate([chosen, shares * self.gains[chosen]], axis=1, dtype=np.float32)

    def gradient(self, batch: Batch, g: Array, logits: Array) -> Gradients:
        scores = self._scores(logits)
        chosen = _chosen(self.formula(batch, logits))
        at_shares = g[:, self.used :] * self.gains[chosen]
        if self.normalised:
            shares = np.take_along_axis(scores, chosen, axis=1)
            total = shares.sum(axis=1, keepdims=True) + 1e-20
            at_shares = (at_shares - np.vecdot(at_shares, shares / total)[:, None]) / total
        at_scores = np.zeros_like(scores)
        np.put_along_axis(at_scores, chosen, at_shares, axis=1)
        if self.sigmoid:
            yield self.logits, at_scores * sigmoid_slope(logits)
        else:
            yield self.logits, softmax_gradient(at_scores, scores)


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

    def multiply(
        self, x: Array, route: Array, out: Array, each: Callable[..., Iterable[None]] = map
    ) -> Array:
        """`each` may deal the experts to threads."""
        results = out.reshape(len(x), self.used, self.weight.shape[1])

        def serve(chosen: tuple[int, Array, Array]) -> None:
            expert, tokens, slots = chosen
            rows = self.rows_for(x, tokens, slots)
            results[tokens, slots] = times_transpose(rows, matrix_of(self.weight, expert))

        list(each(serve, by_expert(route)))
        return out

    def formula(self, batch: Batch, x: Array, route: Array) -> Array:
        return self.multiply(x, route, np.empty((len(x), self.width), np.float32))

    def gradient(self, batch: Batch, g: Array, x: Array, route: Array) -> Gradients:
        at_results = g.reshape(len(g), self.used, -1)
        at_x = np.zeros((len(g), self.slots_in, self.weight.width), np.float32)
        for expert, tokens, slots in by_expert(route):
            matrix = matrix_of(self.weight, expert)
            at_x[tokens, slots % self.slots_in] += times_matrix(at_results[tokens, slots], matrix)
        yield self.x, at_x.reshape(x.shape)


@dataclass(eq=False)
class ExpertBias(Node):
    """Each slot plus its expert's row."""

    x: Node
    route: Node
    biases: Floats

    def formula(self, batch: Batch, x: Array, route: Array) -> Array:
        total: Array = x + self.biases[_chosen(route)].reshape(x.shape)
        return total

    def gradient(self, batch: Batch, g: Array, x: Array, route: Array) -> Gradients:
        yield self.x, g


@dataclass(eq=False)
class ExpertGain(Node):
    """Each slot times its expert's row."""

    x: Node
    route: Node
    gains: Floats

    def formula(self, batch: Batch, x: Array, route: Array) -> Array:
        scaled: Array = x * self.gains[_chosen(route)].reshape(x.shape)
        return scaled

    def gradient(self, batch: Batch, g: Array, x: Array, route: Array) -> Gradients:
        yield self.x, self.formula(batch, g, route)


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

    def gradient(self, batch: Batch, g: Array, x: Array, route: Array) -> Gradients:
        shares = route[:, route.shape[1] // 2 :]
        yield self.x, (shares[..., None] * g[:, None]).reshape(x.shape)
        yield self.route, _at_shares(np.vecdot(x.reshape(*shares.shape, -1), g[:, None]))


@dataclass(eq=False)
class Deal(Node):
    """In each slot, x times the slot's share."""

    x: Node
    route: Node

    def _width(self) -> int:
        return self.x.width * (self.route.width // 2)

    def formula(self, batch: Batch, x: Array, route: Array) -> Array:
        dealt: Array = route[:, route.shape[1] // 2 :, None] * x[:, None, :]
        return dealt.reshape(len(x), self.width)

    def gradient(self, batch: Batch, g: Array, x: Array, route: Array) -> Gradients:
        shares = route[:, route.shape[1] // 2 :]
        at_slots = g.reshape(*shares.shape, -1)
        yield self.x, np.einsum("ts,tsw->tw", shares, at_slots)
        yield self.route, _at_shares(np.vecdot(at_slots, x[:, None]))
