"""Computing nodes by their formulas, in float32. This defines the right answer."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from ..quant import Array
from .batch import Batch
from .ops import Node

Formula = Callable[..., Array]  # of a batch and a node's inputs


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
