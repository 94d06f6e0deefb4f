"""How much the model's answer minds an error in each product's result.

A backward pass carries random gradients from the head, whose covariance is the curvature of the
head's distance. At a product, their size for each token says how much that token matters, and their
covariance says which mixtures of its outputs do.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..checkpoint import Checkpoint
from ..graph import Graph
from ..graph.ops import ExpertMatMul, Node, Product
from ..quant import Array
from ..translation import head_of
from .backward import Backward, Seed, layers_of
from .products import add_lower_gram, mirrored
from .saved import SNAPSHOT, Saved
from .scratch import Scratch

MOST_ROWS = 2048  # in a band. Outputs of different bands count as unrelated


class Sensitivity(NamedTuple):
    tokens: Array  # [token, slot]: the squared size of the gradient
    outputs: list[Array]  # a covariance for each band, or none


def bands(node: Product) -> list[slice]:
    """The rows whose errors are weighed together."""
    count = -(-node.width // MOST_ROWS)
    return [slice(*ends) for ends in pairwise(n * node.width // count for n in range(count + 1))]


def _lower_gram(g: Array) -> Array:
    total = np.zeros((g.shape[1], g.shape[1]), np.float32)
    add_lower_gram(total, g)
    return total


class Sensitivities:
    """They are kept on disk, with a record for each product."""

    def __init__(self, graph: Graph, saved: Saved) -> None:
        self._graph = graph
        self._saved = saved
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}

    def __getitem__(self, node: Product) -> Sensitivity:
        tokens, *outputs = (values for _, values in self._saved.entries(self._numbers[node]))
        return Sensitivity(tokens, outputs)

    def _last_missing(self) -> int:
        """The number of the last layer that lacks a record, or -1."""
        for number, layer in reversed(list(enumerate(layers_of(self._graph)))):
            products = [node for node in layer.nodes if isinstance(node, Product)]
            if not all(self._saved.has(self._numbers[node]) for node in products):
                return number
        return -1

    def _resume(self, backward: Backward, missing: int) -> int:
        """Returns the number of the layers that still have to go backward."""
        entries = self._saved.entries(SNAPSHOT) if self._saved.has(SNAPSHOT) else iter(())
        _, remaining = next(entries, ("", np.array(0)))
        if remaining <= missing:
            return len(backward.layers)
        for number, values in entries:
            node = self._graph.nodes[int(number)]
            backward.gradients[node] = backward.borrow(node)
            backward.gradients[node][:] = values
        return int(remaining)

    def measure(
        self,
        checkpoint: Checkpoint,
        sequences: Array,
        scratch: Scratch,
        threads: int,
        advance: Callable[[int], object],
    ) -> None:
        """`advance` is told of each layer: once going forward, and twice coming back."""
        missing = self._last_missing()
        if missing < 0:
            return
        head = head_of(checkpoint)
        backward = Backward(self._graph, sequences, scratch, threads)
        remaining = self._resume(backward, missing)
        advance(3 * (len(backward.layers) - remaining) + 1)
        for number in range(remaining - 1):
            backward.forward(number)
            advance(1)

        def seed(rows: slice, answers: Array) -> Array:
            return head.random_gradient(answers, np.random.default_rng(rows.start))

        for number in reversed(range(remaining)):
            self._measure_layer(backward, number, seed, sequences.size)
            waiting = {str(self._numbers[node]): g for node, g in backward.gradients.items()}
            self._saved.snapshot({"remaining": np.array(number), **waiting})
            advance(2)

    def _measure_layer(self, backward: Backward, number: int, seed: Seed, tokens: int) -> None:
        is_head = number == len(backward.layers) - 1
        sizes = {
            node: np.zeros((tokens, node.used if isinstance(node, ExpertMatMul) else 1), np.float32)
            for node in backward.layers[number].nodes
            if isinstance(node, Product)
        }

        def measure(rows: slice, node: Node, g: Array, _: Mapping[Node, Array]) -> dict[str, Array]:
            if not isinstance(node, Product):
                return {}
            by_slot = g.reshape(len(g), sizes[node].shape[1], -1)
            sizes[node][rows] = np.vecdot(by_slot, by_slot)
            if is_head or isinstance(node, ExpertMatMul):
                return {}
            # The inputs' covariance takes the other half of each token's weight.
            tempered = g * (sizes[node][rows] + 1e-30) ** -0.25
            return {f"band {band.start}": _lower_gram(tempered[:, band]) for band in bands(node)}

        sums = backward.backward(number, seed, measure)
        for node, by_token in sizes.items():
            outputs = {
                name: mirrored(values) for (own, name), values in sums.items() if own is node
            }
            self._saved.save(self._numbers[node], {"tokens": by_token, **outputs})
