"""A graph cut before each set of products of one input. What lies between two cuts is a stage."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, takewhile

from ..graph import Graph
from ..graph.ops import Attention, Bias, Mix, Node, PoolTexts, Product
from ..nn.transformer import LAYER_RESULT

Readers = Mapping[Node, list[Node]]


@dataclass(frozen=True)
class Stage:
    nodes: list[Node]  # that lead to the cut, starting with the products of the stage before
    live: frozenset[Node]  # whose values are still needed after the cut
    products: list[Product]
    # If the one product is added to a stream of residuals: that stream, and its share over the
    # product's.
    residual: tuple[Node, float] | None
    makes_keys: bool  # or values, of an attention
    starts_layer: bool

    @property
    def input(self) -> Node:
        return self.products[0].x

    @property
    def columns(self) -> int:
        return self.products[0].weight.width


def readers_of(graph: Graph) -> Readers:
    readers = defaultdict(list)
    for node in graph.nodes:
        for source in node.inputs:
            readers[source].append(node)
    return readers


def _residual(product: Node, readers: Readers, live: frozenset[Node]) -> tuple[Node, float] | None:
    while len(readers[product]) == 1 and isinstance(readers[product][0], Bias):
        product = readers[product][0]
    match readers[product]:
        case [Mix() as total] if total.y is product and total.x in live:
            return total.x, total.x_share / total.y_share
    return None


def _makers(node: Node) -> list[Product]:
    """The last products on the way to a node."""
    if isinstance(node, Product):
        return [node]
    return [product for source in node.inputs for product in _makers(source)]


def layer_results(graph: Graph) -> set[Node]:
    return {node for name, node in graph.names.items() if name.startswith(LAYER_RESULT)}


def cut(graph: Graph) -> list[Stage]:
    readers = readers_of(graph)
    place = {node: index for index, node in enumerate(graph.nodes)}
    attentions = (node for node in graph.nodes if isinstance(node, Attention))
    key_makers = {
        product for node in attentions for product in (*_makers(node.k), *_makers(node.v))
    }
    results = layer_results(graph)
    stages: list[Stage] = []
    start = 0
    live = frozenset[Node]()
    # A matrix after a pooling would see only one row for each text, which is too few.
    by_token = takewhile(lambda node: not isinstance(node, PoolTexts), graph.nodes)
    for source, group in groupby(
        by_token, lambda node: node.inputs if isinstance(node, Product) else None
    ):
        if source is None:
            continue
        products = [node for node in group if isinstance(node, Product)]
        stop = place[products[0]]
        nodes = graph.nodes[start:stop]
        live = frozenset(
            node for node in (*live, *nodes) if place[graph.last_readers[node]] >= stop
        )
        residual = _residual(products[0], readers, live) if len(products) == 1 else None
        makes_keys = not key_makers.isdisjoint(products)
        stages.append(
            Stage(nodes, live, products, residual, makes_keys, not results.isdisjoint(nodes))
        )
        start = stop
    return stages
