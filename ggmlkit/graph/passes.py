"""New graphs from old."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from ..checkpoint.rotation import Unrotated
from ..checkpoint.scaled import apart
from ..quant import DecodedType
from . import ops
from .ops import ExpertGain, ExpertMatMul, Gain, Node, Outputs, Product, Rotate
from .structure import Graph

Change = Callable[[Node], Node]


def rewritten(
    graph: Graph, change: Change, exceptions: Mapping[Node, Change] | None = None
) -> Graph:
    """With what `change` makes of each node in its place, and under its names."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        own_change = (exceptions or {}).get(node, change)
        new[node] = own_change(node.with_inputs(new.__getitem__))
    outputs = {name: new[node] for name, node in graph.outputs.items()}
    names = {name: new[node] for name, node in graph.names.items() if node in new}
    return Graph(outputs, names)


def pruned(graph: Graph) -> Graph:
    """In it, all that follows the last attention sees only the tokens whose outputs are wanted."""
    every_token: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in every_token or node.needs_every_token:
            every_token.update([node, *node.inputs])
    new: dict[Node, Node] = {}
    last_rows = cache(Outputs)

    def wanted(node: Node) -> Node:
        return last_rows(node) if node in every_token else new[node]

    for node in graph.nodes:
        if node not in every_token:
            new[node] = node.with_inputs(wanted)
    return Graph({name: wanted(node) for name, node in graph.outputs.items()})


def with_rotated_inputs(graph: Graph) -> Graph:
    """Matrices that are stored rotated are multiplied as they lie, by inputs that are turned."""
    turned = cache(Rotate)

    def as_stored(node: Node) -> Node:
        if not (isinstance(node, Product) and isinstance(node.weight.source, Unrotated)):
            return node
        source = node.weight.source
        return replace(node, x=turned(node.x, source.rotation), weight=source.base)

    sources = [node.weight.source for node in graph.nodes if isinstance(node, Product)]
    is_rotated = any(isinstance(source, Unrotated) for source in sources)
    return rewritten(graph, as_stored) if is_rotated else graph


def with_scales_apart(graph: Graph) -> Graph:
    """Scaled matrices are multiplied as they are stored, and the products are then scaled."""

    def as_stored(node: Node) -> Node:
        found = apart(node.weight) if isinstance(node, Product) else None
        if not (found and isinstance(node, Product)):
            return node
        base, factors = found
        product = replace(node, weight=base)
        if not isinstance(product, ExpertMatMul):
            return Gain(product, factors[:, 0].copy())
        gains = factors[:, 0].reshape(base.shape[:2]).copy()
        return ExpertGain(product, product.route, gains)

    types = {node.weight.storage for node in graph.nodes if isinstance(node, Product)}
    is_scaled = any(isinstance(kind, DecodedType) for kind in types)
    return rewritten(graph, as_stored) if is_scaled else graph


def with_pictures(
    graph: Graph, entries: Sequence[str], is_mutual: Callable[[ops.Attention], bool]
) -> Graph:
    """A picture token's row has a part for each of the named nodes.

    The first takes that node's place, and the others are added to theirs.
    """
    bounds = ops.PictureBounds()

    def entered(number: int, x: Node) -> Node:
        rows = ops.PictureRows(x.width, number * x.width)
        return (x if number else ops.Times(x, ops.IsText(x.width))) + rows

    def looking_ahead(node: Node) -> Node:
        if isinstance(node, ops.Attention) and is_mutual(node):
            return replace(node, bounds=bounds)
        return node

    changes = {graph.names[name]: partial(entered, n) for n, name in enumerate(entries)}
    return rewritten(graph, looking_ahead, changes)


def within_texts(graph: Graph, *, looks_ahead: bool) -> Graph:
    """For packed texts. Where tokens look ahead, a window lies half to each side."""
    bounds = cache(partial(ops.TextBounds, looks_ahead))

    def bounded(node: Node) -> Node:
        if not isinstance(node, ops.Attention):
            return node
        reach = node.window and (node.window // 2 if looks_ahead else node.window - 1)
        return replace(node, window=None, bounds=bounds(reach), is_kept=False)

    return rewritten(graph, bounded)
