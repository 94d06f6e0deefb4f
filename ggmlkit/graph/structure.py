"""A graph as a whole: the order of its nodes, and passes over it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from ..quant import Array
from .ops import AddPositions, Angles, Attention, Concatenation, Node, Outputs, Product, Recurrent, Temperature

_POSITIONAL = (Attention, Recurrent, AddPositions, Temperature)  # a row's result depends on where the row is


def _with_inputs(node: Node, new: Callable[[Node], Node]) -> Node:
    if isinstance(node, Concatenation):
        return Concatenation(tuple(map(new, node.parts)))
    inputs = {name: new(value) for name, value in vars(node).items() if isinstance(value, Node)}
    return replace(node, **inputs)  # type: ignore[type-var]


@dataclass(frozen=True)
class Graph:
    logits: Node
    vectors: Mapping[str, Array] = field(default_factory=dict)  # the tensors that nodes hold as arrays, by name

    @cached_property
    def nodes(self) -> list[Node]:
        """Each after its inputs, and the products of one input together. A recursive walk would overflow."""
        done: dict[Node, None] = {}
        stack = [self.logits]
        while stack:
            waiting = [node for node in stack[-1].inputs if node not in done]
            if waiting:
                stack.append(waiting[0])
            else:
                done[stack.pop()] = None
        together: dict[object, list[Node]] = defaultdict(list)
        for node in done:
            together[tuple(node.inputs) if isinstance(node, Product) else node].append(node)
        return [node for nodes in together.values() for node in nodes]

    @cached_property
    def layers(self) -> dict[Attention, int]:
        """Each attention, and the number of its cache."""
        caches: dict[object, int] = {}
        attentions = (node for node in self.nodes if isinstance(node, Attention))
        return {node: caches.setdefault((node.k, node.v, node.window), len(caches)) for node in attentions}

    @cached_property
    def cache_writers(self) -> list[Attention]:
        """For each cache, the first attention that has it."""
        firsts: dict[int, Attention] = {}
        for node, number in self.layers.items():
            firsts.setdefault(number, node)
        return list(firsts.values())

    @cached_property
    def states(self) -> dict[Recurrent, int]:
        """Each recurrent node, and the number of its state."""
        return {node: n for n, node in enumerate(node for node in self.nodes if isinstance(node, Recurrent))}

    @cached_property
    def last_readers(self) -> dict[Node, Node]:
        """After its last reader, a node's memory is free."""
        return {source: node for node in self.nodes for source in node.inputs}

    @cached_property
    def _longrope(self) -> list[Angles]:
        return [node for node in self.nodes if isinstance(node, Angles) and node.long_frequencies is not None]

    def is_long(self, length: int) -> bool:
        """Whether a sequence of that length takes LongRoPE's other frequencies."""
        return any(node.is_long(length) for node in self._longrope)

    def rewritten(self, change: Callable[[Node], Node]) -> "Graph":
        """With what `change` makes of each node in its place."""
        rebuilt: dict[Node, Node] = {}
        for node in self.nodes:
            rebuilt[node] = change(_with_inputs(node, rebuilt.__getitem__))
        return replace(self, logits=rebuilt[self.logits])

    def pruned(self) -> "Graph":
        """The same graph, in which all that follows the last attention sees only the tokens whose logits are wanted."""
        every_token: set[Node] = set()
        for node in reversed(self.nodes):
            if node in every_token or not node.inputs or isinstance(node, _POSITIONAL):
                every_token.update([node, *node.inputs])
        rebuilt: dict[Node, Node] = {}
        outputs = cache(Outputs)

        def wanted(node: Node) -> Node:
            return outputs(node) if node in every_token else rebuilt[node]

        for node in self.nodes:
            if node not in every_token:
                rebuilt[node] = _with_inputs(node, wanted)
        return replace(self, logits=wanted(self.logits))
