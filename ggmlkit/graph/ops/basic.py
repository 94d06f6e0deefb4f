"""What a node is, and the ops behind its operators: sums, products and slices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.rotation import Rotation
from ...quant import Array, Floats
from ..batch import Batch

Gradients = Iterator[tuple["Node", Array]]


@dataclass(eq=False)
class Node:
    """Its inputs are those of its fields that are nodes, in their order."""

    # Whether it reads the batch's inputs, or a row's result depends on where the row is.
    needs_every_token: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.inputs: list[Node] = [
            value for value in vars(self).values() if isinstance(value, Node)
        ]
        self.width: int = self._width()

    def _width(self) -> int:
        """Kernels trust the shapes, so this is also where an op asserts them."""
        return self.inputs[0].width

    def formula(self, *batch_and_inputs: Any, **_: Any) -> Array:
        raise NotImplementedError

    def gradient(self, *batch_g_and_inputs: Any, **_: Any) -> Gradients:
        """From a loss's gradient `g` at the result, that at each input which has one.

        The batch is one whole sequence.
        """
        assert not self.inputs, "an op with inputs needs a gradient"
        yield from ()

    def with_inputs(self, new: Callable[["Node"], "Node"]) -> "Node":
        fields = vars(self).items()
        return replace(self, **{name: new(old) for name, old in fields if isinstance(old, Node)})

    def __add__(self, other: "Node") -> "Node":
        return Mix(self, other)

    def __mul__(self, factor: float) -> "Node":
        return self if factor == 1 else Scale(self, float(factor))

    def __matmul__(self, weight: Tensor) -> "Node":
        return MatMul(self, weight)

    def split(self, *widths: int) -> list["Node"]:
        """Consecutive columns, such as Q, K and V. The pattern repeats to the last column."""
        runs = self.width // sum(widths)
        return [Slice(self, sum(widths[:n]), width, runs) for n, width in enumerate(widths)]


@dataclass(eq=False)
class Embed(Node):
    """Each token's row of a table, or that of an earlier token. Before the first it is zeros."""

    needs_every_token = True
    table: Tensor
    back: int = 0

    def _width(self) -> int:
        return self.table.width

    def formula(self, batch: Batch) -> Array:
        ids = batch.tokens_back(self.back)
        rows = self.table.take(np.maximum(ids, 0).tolist()).astype(np.float32, copy=False)
        if self.back:
            rows[ids < 0] = 0
        return rows


@dataclass(eq=False)
class Product(Node):
    x: Node
    weight: Tensor


def times_transpose(x: Array, weight: Tensor) -> Array:
    """A tile of rows is decoded, used and dropped, so the matrix is never whole in memory."""
    out = np.empty((len(x), weight.shape[0]), np.float32)
    if len(x):
        for start, stop in weight.tiles():
            out[:, start:stop] = x @ weight.rows(start, stop).T
    return out


def times_matrix(g: Array, weight: Tensor) -> Array:
    total = np.zeros((len(g), weight.width), np.float32)
    for start, stop in weight.tiles():
        total += g[:, start:stop] @ weight.rows(start, stop)
    return total


@dataclass(eq=False)
class MatMul(Product):
    """x times the transpose of a weight matrix [out, in]."""

    def _width(self) -> int:
        assert self.weight.width == self.x.width
        return self.weight.shape[0]

    def formula(self, batch: Batch, x: Array) -> Array:
        return times_transpose(x, self.weight)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, times_matrix(g, self.weight)


@dataclass(eq=False)
class Bias(Node):
    x: Node
    bias: Floats

    def _width(self) -> int:
        assert self.bias.shape == (self.x.width,)
        return self.x.width

    def formula(self, batch: Batch, x: Array) -> Array:
        total: Array = x + self.bias
        return total

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, g


@dataclass(eq=False)
class Gain(Node):
    x: Node
    gain: Floats

    def _width(self) -> int:
        assert self.gain.shape == (self.x.width,)
        return self.x.width

    def formula(self, batch: Batch, x: Array) -> Array:
        scaled: Array = x * self.gain
        return scaled

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, g * self.gain


@dataclass(eq=False)
class Scale(Node):
    x: Node
    factor: float

    def formula(self, batch: Batch, x: Array) -> Array:
        return x * self.factor

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, g * self.factor


@dataclass(eq=False)
class Mix(Node):
    x: Node
    y: Node
    x_share: float = 1.0
    y_share: float = 1.0

    def _width(self) -> int:
        assert self.x.width == self.y.width
        return self.x.width

    def formula(self, batch: Batch, x: Array, y: Array) -> Array:
        total: Array = self.x_share * x + self.y_share * y
        return total

    def gradient(self, batch: Batch, g: Array, x: Array, y: Array) -> Gradients:
        yield self.x, g if self.x_share == 1 else g * self.x_share
        yield self.y, g if self.y_share == 1 else g * self.y_share


@dataclass(eq=False)
class Times(Node):
    x: Node
    y: Node

    def _width(self) -> int:
        assert self.x.width == self.y.width
        return self.x.width

    def formula(self, batch: Batch, x: Array, y: Array) -> Array:
        product: Array = x * y
        return product

    def gradient(self, batch: Batch, g: Array, x: Array, y: Array) -> Gradients:
        yield self.x, g * y
        yield self.y, g * x


@dataclass(eq=False)
class Constant(Node):
    """The same row for each token of another node."""

    beside: Node
    row: Floats

    def _width(self) -> int:
        return len(self.row)

    def formula(self, batch: Batch, beside: Array) -> Array:
        return np.tile(self.row, (len(beside), 1))

    def gradient(self, batch: Batch, g: Array, beside: Array) -> Gradients:
        yield from ()


@dataclass(eq=False)
class Slice(Node):
    """`count` columns from `start` on, of each of some equal runs, such as heads."""

    x: Node
    start: int
    count: int
    runs: int = 1

    def _width(self) -> int:
        assert self.start + self.count <= self.x.width // self.runs
        return self.count * self.runs

    def formula(self, batch: Batch, x: Array) -> Array:
        runs = x.reshape(len(x), self.runs, self.x.width // self.runs)
        return runs[..., self.start : self.start + self.count].reshape(len(x), self.width)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        runs = np.zeros_like(x).reshape(len(x), self.runs, -1)
        runs[..., self.start : self.start + self.count] = g.reshape(len(g), self.runs, -1)
        yield self.x, runs.reshape(x.shape)


@dataclass(eq=False)
class Outputs(Node):
    """Only the last tokens of the batch, whose outputs are wanted."""

    x: Node

    def formula(self, batch: Batch, x: Array) -> Array:
        return x[len(x) - batch.outputs :]

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, np.pad(g, [(len(x) - len(g), 0), (0, 0)])


@dataclass(eq=False)
class Rotate(Node):
    """The inputs of a matrix that is stored rotated. There may be several in a row."""

    x: Node
    rotation: Rotation

    def _width(self) -> int:
        assert self.x.width % len(self.rotation.signs) == 0
        return self.x.width

    def formula(self, batch: Batch, x: Array) -> Array:
        return self.rotation.of_inputs(x.reshape(-1, len(self.rotation.signs))).reshape(x.shape)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, self.rotation.undone(g.reshape(-1, len(self.rotation.signs))).reshape(x.shape)
