"""Computing nodes by their formulas, in float32. This defines the right answer."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ..quant import Array
from .batch import Batch
from .ops import Gradients, Node

Formula = Callable[..., Array]  # of a batch and a node's inputs
Gradient = Callable[..., Gradients]  # of a batch, the gradient at a node, and its inputs


def interpret(
    nodes: Sequence[Node],
    batch: Batch,
    wanted: Collection[Node],
    *,
    known: Mapping[Node, Array] | None = None,
    formulas: Mapping[Node, Formula] | None = None,
) -> dict[Node, Array]:
    """The values of the `wanted` nodes. Each of the others is dropped after its last use.

    `known` has the inputs that are not among the nodes, and `formulas` replace some nodes' own.
    """
    values = dict(known or {})
    formulas = formulas or {}
    last_readers = {source: node for node in nodes for source in node.inputs}
    with np.errstate(all="ignore"):  # exp may overflow harmlessly. What matters shows in the result
        for node in nodes:
            formula = formulas.get(node, node.formula)
            values[node] = formula(batch, *(values[source] for source in node.inputs))
            for source in node.inputs:
                if last_readers[source] is node and source not in wanted:
                    values.pop(source, None)
    return {node: values[node] for node in wanted}


def backpropagate(
    nodes: Sequence[Node],
    batch: Batch,
    values: Mapping[Node, Array],
    seeds: Mapping[Node, Array],
    *,
    gradients: Mapping[Node, Gradient] | None = None,
) -> Gradients:
    """A loss's gradient at each node that has one: the last first, and then the nodes' inputs.

    `seeds` has those at the outputs, and `gradients` replace some nodes' own.
    """
    waiting = dict(seeds)
    gradients = gradients or {}
    for node in reversed(nodes):
        g = waiting.pop(node, None)
        if g is None:
            continue
        yield node, g
        gradient = gradients.get(node, node.gradient)
        with np.errstate(all="ignore"):
            for source, share in gradient(batch, g, *(values[source] for source in node.inputs)):
                waiting[source] = waiting[source] + share if source in waiting else share
    yield from waiting.items()
