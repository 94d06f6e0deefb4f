"""Running a base with its adapters beside it: x W + (x down) up. The base's weights stay in place, on their kernels."""

from dataclasses import replace

from ..graph import Graph
from ..graph.ops import Gain, MatMul, Node, Product
from ..registry import Tensor
from .adapted import Adapted


def _apart(node: Node) -> Node:
    if not (isinstance(node, Product) and isinstance(adapted := node.weight.source, Adapted)):
        return node
    if adapted.has_magnitudes and not (isinstance(node, MatMul) and adapted.column_gains is None):
        return node  # it is merged each time that it is read
    up, down = map(Tensor.of, adapted.factors())
    total = _apart(replace(node, weight=adapted.base)) + replace(node, x=replace(node, weight=down), weight=up)
    return Gain(total, adapted.row_gains()) if adapted.has_magnitudes else total


def unmerged(graph: Graph) -> Graph:
    is_adapted = any(isinstance(node, Product) and isinstance(node.weight.source, Adapted) for node in graph.nodes)
    return graph.rewritten(_apart) if is_adapted else graph
