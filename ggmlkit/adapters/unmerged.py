"""Running a base with its adapters beside it: x W + (x down) up.

The base's weights stay in place, on their kernels.
"""

from dataclasses import replace

from ..checkpoint import Tensor
from ..graph import Graph
from ..graph.ops import Gain, MatMul, Node, Product
from ..graph.passes import rewritten
from .adapted import Adapted


def _is_adapted(node: Node) -> bool:
    return isinstance(node, Product) and isinstance(node.weight.source, Adapted)


def _apart(node: Node) -> Node:
    if not isinstance(node, Product):
        return node
    adapted = node.weight.source
    if not isinstance(adapted, Adapted):
        return node
    if adapted.has_magnitudes and not (isinstance(node, MatMul) and adapted.column_gains is None):
        return node  # it is merged each time that it is read
    up, down = map(Tensor.of, adapted.factors())
    base = _apart(replace(node, weight=adapted.base))
    narrow = replace(node, weight=down)
    total = base + replace(node, x=narrow, weight=up)
    return Gain(total, adapted.row_gains()) if adapted.has_magnitudes else total


def unmerged(graph: Graph) -> Graph:
    return rewritten(graph, _apart) if any(map(_is_adapted, graph.nodes)) else graph
