"""What the activations tell: where two computations part, and what rounding does to them."""

from collections.abc import Sequence

import numpy as np

from ...checkpoint import Checkpoint
from ...errors import listing
from ...graph import Graph
from ...graph.ops import Product
from ...quant import Floats
from ...translation import build_graph
from .findings import Fault
from .rounding import Pair, is_coarse
from .sides import Sides, relative_error

MATRICES_TRIED = 16
CANCELLING = 0.9  # independent errors give 1
TRACED_TOKENS = 8
COSTLIEST = 4


def _products(checkpoint: Checkpoint, graph: Graph) -> dict[str, Product]:
    """By the name of the matrix. Experts have inputs of their own, and are left out."""
    names = {id(tensor): name for name, tensor in checkpoint.tensors.items()}
    plain = [
        node for node in graph.nodes if isinstance(node, Product) and len(node.weight.shape) == 2
    ]
    return {names[id(node.weight)]: node for node in plain if id(node.weight) in names}


def errors_cancel(sides: Sides, pairs: Sequence[Pair]) -> bool:
    """Whether, on real inputs, a row's errors add up to less than independent ones would."""
    graph = build_graph(sides.reference)
    products = _products(sides.reference, graph)
    known = [pair for pair in pairs if pair.name in products]
    tried = known[:: -(-len(known) // MATRICES_TRIED) or 1]
    if not tried:
        return True
    inputs = Graph({pair.name: products[pair.name].x for pair in tried})
    values = sides.values(sides.reference, sides.sample, inputs)
    shares = []
    for pair in tried:
        misses = np.subtract(*pair.samples())
        x = values[pair.name] / np.linalg.norm(values[pair.name], axis=1, keepdims=True).clip(1e-30)
        shares.append(
            np.square(x @ misses.T).sum() / (np.square(x).sum(0) @ np.square(misses).sum(0))
        )
    return bool(np.median(shares) < CANCELLING)


def _traced(sides: Sides, checkpoint: Checkpoint) -> tuple[dict[str, Floats], list[str]]:
    """The values of each named node, and of each product and its input; and the nodes' names."""
    graph = build_graph(checkpoint)
    outputs = dict(graph.names)
    for name, product in _products(checkpoint, graph).items():
        outputs |= {f"into {name}": product.x, f"from {name}": product}
    values = sides.values(checkpoint, sides.sample[:TRACED_TOKENS], Graph(outputs))
    return values, list(graph.names)


def gap_fault(sides: Sides, loss: float) -> Fault:
    """For logits that differ although no setting or tensor is wrong."""
    theirs, nodes = _traced(sides, sides.reference)
    ours, _ = _traced(sides, sides.model)
    errors = {
        name: relative_error(ours[name], values)
        for name, values in theirs.items()
        if name in ours and ours[name].shape == values.shape
    }
    nodes = [name for name in nodes if name in errors]
    first = next(name for name in nodes if errors[name] >= max(map(errors.__getitem__, nodes)) / 3)
    costs = {
        name: errors[f"from {name}"] - errors[f"into {name}"]
        for name, tensor in sides.model.tensors.items()
        if f"from {name}" in errors
        and not tensor.same_bytes(sides.reference.tensors.get(name, tensor))
    }
    costliest = sorted(costs, key=costs.__getitem__, reverse=True)[:COSTLIEST]
    cause = (
        f"its {sides.head.answers} lie at {sides.head.in_words(loss)}, which is more than its "
        f"types explain. The activations part at {first}, by {errors[first]:.0%}"
    )
    if not costliest:
        return Fault("weights", first, cause)
    wider = {name: "q8_0" if is_coarse(sides.model.tensors[name]) else "f32" for name in costliest}
    flags = tuple(
        word for name, kind in wider.items() for word in ("--tensor-type", f"{name}={kind}")
    )
    cause += f". Rounding costs most in {listing(costliest)}"
    return Fault("weights", first, cause, tuple(costliest), flags)
