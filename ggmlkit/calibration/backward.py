"""A backward pass over many sequences, with one layer in memory at a time.

On the way forward only the values between layers are kept, in temporary files. On the way back each
layer is computed again from them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..graph import Batch, Graph
from ..graph.interpreter import Formula, Gradient, backpropagate, interpret
from ..graph.ops import Gradients, MatMul, Node
from ..quant import Array
from ..workers import Workers
from .activations import as_float32, products_in, threads_each
from .products import Factor, each_of, near
from .scratch import Scratch
from .stages import layer_results

OUTPUTS_AT_ONCE = 1 << 24  # for each thread
WEIGHTS_AT_ONCE = 1 << 20  # of a head

# From some rows of the tokens, and the model's outputs for them: the loss's gradient at those.
Seed = Callable[[slice, Array], Array]
# From such rows, a node, the gradient at it and all the values of its layer: something to add up.
Measure = Callable[[slice, Node, Array, Mapping[Node, Array]], Mapping[str, Array]]
Sums = dict[tuple[Node, str], Array]


class Layer(NamedTuple):
    """The first has the embedding too, and the last is the head."""

    nodes: list[Node]
    given: list[Node]  # the earlier ones that it reads


def layers_of(graph: Graph) -> list[Layer]:
    results = layer_results(graph)
    ends = [place + 1 for place, node in enumerate(graph.nodes[:-1]) if node in results]
    layers = []
    for start, stop in pairwise([0, *ends, len(graph.nodes)]):
        nodes = graph.nodes[start:stop]
        sources = dict.fromkeys(source for node in nodes for source in node.inputs)
        layers.append(Layer(nodes, [source for source in sources if source not in nodes]))
    return layers


def _by_tiles(node: MatMul, threads: int) -> tuple[Formula, Gradient]:
    """For a head, whose matrix is too large to keep."""
    weight = node.weight

    def formula(batch: Batch, x: Array) -> Array:
        out = np.empty((len(x), node.width), np.float32)
        for start, stop in weight.tiles(WEIGHTS_AT_ONCE):
            out[:, start:stop] = near(x, weight.rows(start, stop).T, threads)
        return out

    def gradient(batch: Batch, g: Array, x: Array) -> Gradients:
        total = np.zeros_like(x)
        for start, stop in weight.tiles(WEIGHTS_AT_ONCE):
            total += near(g[:, start:stop], weight.rows(start, stop), threads)
        yield node.x, total

    return formula, gradient


def _whole(node: MatMul, tokens: int, threads: int) -> tuple[Formula, Gradient]:
    matrix = as_float32(node.weight)
    forward, backward = (Factor(side, tokens, threads) for side in (matrix.T, matrix))
    return lambda batch, x: forward(x), lambda batch, g, x: iter([(node.x, backward(g))])


class Backward:
    def __init__(self, graph: Graph, sequences: Array, scratch: Scratch, threads: int) -> None:
        (self._output,) = graph.outputs.values()
        self.layers = layers_of(graph)
        self._sequences = sequences
        self._scratch = scratch
        self._threads = threads
        self._values: dict[Node, Array] = {}  # [tokens of all sequences, width]
        self.gradients: dict[Node, Array] = {}  # likewise, of the layers that are still to come

    def borrow(self, node: Node) -> Array:
        return self._scratch.borrow((self._sequences.size, node.width))

    def _parts(self, layer: Layer) -> list[slice]:
        """Whole sequences. But a head takes each token by itself, and its outputs are large."""
        step = self._sequences.shape[1]
        if self._output in layer.nodes and not any(node.needs_every_token for node in layer.nodes):
            step = min(step, max(1, OUTPUTS_AT_ONCE // self._output.width))
        size = self._sequences.size
        return [slice(start, min(size, start + step)) for start in range(0, size, step)]

    def _products(self, layer: Layer) -> tuple[dict[Node, Formula], dict[Node, Gradient]]:
        is_head = self._output in layer.nodes
        both_ways = _by_tiles if is_head else partial(_whole, tokens=self._sequences.size)
        spare = threads_each(self._threads, len(self._parts(layer)))
        products = [node for node in layer.nodes if isinstance(node, MatMul)]
        found = each_of(lambda node: both_ways(node, threads=spare), products, self._threads)
        formulas, gradients = zip(*found) if found else ((), ())
        return dict(zip(products, formulas)), dict(zip(products, gradients))

    def _each_part(self, layer: Layer, work: Callable[[slice, Batch], Sums]) -> Sums:
        """They are added in their order, whichever thread is first."""
        total: Sums = {}
        parts = self._parts(layer)
        batches = [Batch.whole(self._sequences.ravel()[rows]) for rows in parts]
        with Workers(min(self._threads, len(parts))) as pool:
            for sums in pool.map(work, parts, batches):
                for key, values in sums.items():
                    total[key] = np.add(total[key], values, out=values) if key in total else values
        return total

    def _known(self, layer: Layer, rows: slice) -> dict[Node, Array]:
        return {node: self._values[node][rows] for node in layer.given}

    def forward(self, number: int) -> None:
        layer = self.layers[number]
        read_later = {node for later in self.layers[number + 1 :] for node in later.given}
        kept = {node: self.borrow(node) for node in layer.nodes if node in read_later}
        formulas = products_in(layer.nodes, self._sequences, self._threads, {})

        def run(rows: slice, batch: Batch) -> Sums:
            known = self._known(layer, rows)
            found = interpret(layer.nodes, batch, kept, known=known, formulas=formulas)
            for node, values in found.items():
                kept[node][rows] = values
            return {}

        self._each_part(layer, run)
        self._values |= kept

    def backward(self, number: int, seed: Seed, measure: Measure) -> Sums:
        """Once the layers before it have gone forward, and those after it backward."""
        layer = self.layers[number]
        is_head = self._output in layer.nodes
        formulas, gradients = self._products(layer)
        arriving = {
            node: self.gradients.pop(node) for node in layer.nodes if node in self.gradients
        }
        for node in layer.given:
            if node not in self.gradients:
                self.gradients[node] = self.borrow(node)
                self.gradients[node].fill(0)

        def run(rows: slice, batch: Batch) -> Sums:
            known = self._known(layer, rows)
            wanted = {*layer.nodes, *known}
            values = interpret(layer.nodes, batch, wanted, known=known, formulas=formulas)
            seeds = {node: g[rows] for node, g in arriving.items()}
            if is_head:
                seeds[self._output] = seed(rows, values[self._output])
            sums: Sums = {}
            for node, g in backpropagate(layer.nodes, batch, values, seeds, gradients=gradients):
                if node in known:
                    self.gradients[node][rows] += g
                else:
                    found = measure(rows, node, g, values)
                    sums |= {(node, name): each for name, each in found.items()}
            return sums

        sums = self._each_part(layer, run)
        used = [self._values.pop(node) for node in layer.nodes if node in self._values]
        for array in (*used, *arriving.values()):
            self._scratch.give_back(array)
        return sums
