"""A graph as a whole: its outputs, the names and the order of its nodes, and its caches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from .ops import Angles, Caching, Node, Product, Recurrent


@dataclass(frozen=True)
class Graph:
    """Nodes go by llama.cpp's names, such as `inp_embd`, `Qcur-0` and `l_out-0`."""

    outputs: Mapping[str, Node]
    names: Mapping[str, Node] = field(default_factory=dict)  # in the order of the forward pass

    def ending_in(self, names: Iterable[str]) -> "Graph":
        """The graph whose outputs are those nodes."""
        return replace(self, outputs={name: self.names[name] for name in names})

    @cached_property
    def nodes(self) -> list[Node]:
        """Each after its inputs, and the products of one input together."""
        together: dict[object, list[Node]] = defaultdict(list)
        for node in _inputs_first(self.outputs.values()):
            group = tuple(node.inputs) if isinstance(node, Product) else node
            together[group].append(node)
        return [node for nodes in together.values() for node in nodes]

    @cached_property
    def layers(self) -> dict[Caching, int]:
        """Each node that has a cache, and the number of that."""
        caches: dict[object, int] = {}
        numbers = {}
        for node in self.nodes:
            if isinstance(node, Caching):
                numbers[node] = caches.setdefault(node.cached, len(caches))
        return numbers

    @cached_property
    def cache_writers(self) -> list[Caching]:
        """For each cache, the first node that has it."""
        firsts: dict[int, Caching] = {}
        for node, number in self.layers.items():
            firsts.setdefault(number, node)
        return list(firsts.values())

    @cached_property
    def states(self) -> dict[Recurrent, int]:
        """Each recurrent node, and the number of its state."""
        recurrent = [node for node in self.nodes if isinstance(node, Recurrent)]
        return {node: number for number, node in enumerate(recurrent)}

    @cached_property
    def last_readers(self) -> dict[Node, Node]:
        """After its last reader, a node's memory is free, unless the node is an output."""
        return {source: node for node in self.nodes for source in node.inputs}

    @cached_property
    def _angles(self) -> list[Angles]:
        return [node for node in self.nodes if isinstance(node, Angles)]

    def is_long(self, length: int) -> bool:
        """Whether a sequence of that length takes LongRoPE's other frequencies."""
        return any(node.is_long(length) for node in self._angles)


def _inputs_first(outputs: Iterable[Node]) -> list[Node]:
    """A recursive walk would overflow the stack of a deep model."""
    done: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        waiting = [node for node in stack[-1].inputs if node not in done]
        if waiting:
            stack.append(waiting[0])
        else:
            done[stack.pop()] = None
    return list(done)
