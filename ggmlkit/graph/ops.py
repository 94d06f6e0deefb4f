"""The nodes of a graph. Each stands for a float32 matrix with one row for each token of a batch."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from ..quant import Array, Floats
from ..registry import Tensor


class Node:
    width: int

    def __post_init__(self) -> None:
        self.inputs = [value for value in vars(self).values() if isinstance(value, Node)]
        self.width = self._width()

    def _width(self) -> int:
        return self.inputs[0].width

    def __add__(self, other: "Node") -> "Node":
        return Mix(self, other)

    def __matmul__(self, weight: Tensor) -> "Node":
        return MatMul(self, weight)


@dataclass(eq=False)
class Embed(Node):
    """Each token's row of a table; or the row of the token before it, and zeros for the first."""

    table: Tensor
    previous: bool = False

    def _width(self) -> int:
        return self.table.width


@dataclass(eq=False)
class Angles(Node):
    """The cosines, then the sines, of each token's position times each frequency."""

    frequencies: Array
    bf16: bool = False

    def _width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(eq=False)
class MatMul(Node):
    """x times the transpose of a weight matrix [out, in]."""

    x: Node
    weight: Tensor

    def _width(self) -> int:
        assert self.weight.width == self.x.width, "kernels trust the shapes"
        return self.weight.shape[0]


@dataclass(eq=False)
class Norm(Node):
    """Each run of len(gain) values over its root mean square, times the gain."""

    x: Node
    gain: Floats
    eps: float


@dataclass(eq=False)
class Rope(Node):
    """Turns pairs of each head's values: neighbours, or one from each half."""

    x: Node
    angles: Node
    halves: bool = False


@dataclass(eq=False)
class Attention(Node):
    """Causal attention over the cache, to which it first adds k and v."""

    q: Node
    k: Node
    v: Node
    head_size: int
    window: int | None = None  # keys that a token sees, its own included

    @property
    def kv_heads(self) -> int:
        return self.k.width // self.head_size


@dataclass(eq=False)
class Mix(Node):
    x: Node
    y: Node
    x_share: float = 1.0
    y_share: float = 1.0


@dataclass(eq=False)
class SwiGlu(Node):
    """gate * sigmoid(gate) * up"""

    gate: Node
    up: Node


@dataclass(eq=False)
class ReluSquared(Node):
    x: Node


@dataclass(eq=False)
class GatedAdd(Node):
    """x + gain * sigmoid(gates . the first values of control) * y, with one row of `gates` for each head."""

    x: Node
    y: Node
    control: Node
    gates: Floats
    gain: float


@dataclass(eq=False)
class SoftCap(Node):
    """cap * tanh(x / cap), of the first `count` values."""

    x: Node
    cap: float
    count: int

    def _width(self) -> int:
        return self.count


@dataclass(eq=False)
class Outputs(Node):
    """Only the last tokens of the batch, whose logits are wanted. It spares a prompt the last products."""

    x: Node


@dataclass(frozen=True)
class Graph:
    logits: Node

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
            together[(node.x,) if isinstance(node, MatMul) else node].append(node)
        return [node for nodes in together.values() for node in nodes]

    @cached_property
    def layers(self) -> dict[Attention, int]:
        return {node: n for n, node in enumerate(node for node in self.nodes if isinstance(node, Attention))}

    @cached_property
    def last_readers(self) -> dict[Node, Node]:
        """After its last reader, a node's memory is free."""
        return {source: node for node in self.nodes for source in node.inputs}
