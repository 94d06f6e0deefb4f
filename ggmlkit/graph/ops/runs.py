"""The ops that take a token's row as equal runs: heads, residual streams or experts' slots."""

from dataclasses import dataclass

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch
from .activations import sigmoid, sigmoid_slope, softmax, softmax_gradient
from .basic import Gradients, Node


def _in_runs(x: Array, runs: int) -> Array:
    return x.reshape(len(x), runs, x.shape[1] // runs)


@dataclass(eq=False)
class Join(Node):
    """Each run of x, followed by that of y."""

    x: Node
    y: Node
    runs: int = 1

    def _width(self) -> int:
        assert self.x.width % self.runs == self.y.width % self.runs == 0
        return self.x.width + self.y.width

    def formula(self, batch: Batch, x: Array, y: Array) -> Array:
        joined = np.concatenate([_in_runs(x, self.runs), _in_runs(y, self.runs)], axis=2)
        return joined.reshape(len(x), self.width)

    def gradient(self, batch: Batch, g: Array, x: Array, y: Array) -> Gradients:
        at_x, at_y = np.split(_in_runs(g, self.runs), [self.x.width // self.runs], axis=2)
        yield self.x, at_x.reshape(x.shape)
        yield self.y, at_y.reshape(y.shape)


@dataclass(eq=False)
class Repeat(Node):
    x: Node
    runs: int

    def _width(self) -> int:
        return self.x.width * self.runs

    def formula(self, batch: Batch, x: Array) -> Array:
        return np.tile(x, self.runs)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, _in_runs(g, self.runs).sum(axis=1)


@dataclass(eq=False)
class SumOfRuns(Node):
    x: Node
    runs: int

    def _width(self) -> int:
        assert self.x.width % self.runs == 0
        return self.x.width // self.runs

    def formula(self, batch: Batch, x: Array) -> Array:
        total: Array = _in_runs(x, self.runs).sum(axis=1)
        return total

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, np.tile(g, self.runs)


@dataclass(eq=False)
class GatedCopies(Node):
    """For each of the gates, a run that is x * sigmoid(gate)."""

    x: Node
    gates: Node

    def _width(self) -> int:
        return self.gates.width * self.x.width

    def formula(self, batch: Batch, x: Array, gates: Array) -> Array:
        copies: Array = sigmoid(gates)[:, :, None] * x[:, None, :]
        return copies.reshape(len(x), self.width)

    def gradient(self, batch: Batch, g: Array, x: Array, gates: Array) -> Gradients:
        at_copies = _in_runs(g, self.gates.width)
        yield self.x, np.einsum("tr,trw->tw", sigmoid(gates), at_copies)
        yield self.gates, np.einsum("tw,trw->tr", x, at_copies) * sigmoid_slope(gates)


@dataclass(eq=False)
class Agreement(Node):
    """For each run, the signed root of the scaled dot product of x's and y's."""

    x: Node
    y: Node
    runs: int

    def _width(self) -> int:
        assert self.x.width == self.y.width and self.x.width % self.runs == 0
        return self.runs

    def formula(self, batch: Batch, x: Array, y: Array) -> Array:
        dots = _in_runs(x * y, self.runs).sum(axis=2) * (self.x.width // self.runs) ** -0.5
        roots: Array = np.sign(dots) * np.sqrt(np.maximum(abs(dots), 1e-6))
        return roots

    def gradient(self, batch: Batch, g: Array, x: Array, y: Array) -> Gradients:
        size = self.x.width // self.runs
        roots = np.maximum(abs(self.formula(batch, x, y)), 1e-3)
        at_dots = g / (2 * roots * size**0.5) * (roots > 1.001e-3)
        yield self.x, at_dots.repeat(size, axis=1) * y
        yield self.y, at_dots.repeat(size, axis=1) * x


@dataclass(eq=False)
class Pool(Node):
    """A mean of the runs, weighted by a softmax of their dot products with the query."""

    x: Node
    query: Floats

    def _width(self) -> int:
        assert self.x.width % len(self.query) == 0
        return len(self.query)

    def formula(self, batch: Batch, x: Array) -> Array:
        runs = _in_runs(x, self.x.width // self.width)
        mean: Array = np.einsum("tr,trw->tw", softmax(runs @ self.query), runs)
        return mean

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        runs = _in_runs(x, self.x.width // self.width)
        shares = softmax(runs @ self.query)
        at_scores = softmax_gradient(np.einsum("tw,trw->tr", g, runs), shares)
        at_runs = shares[..., None] * g[:, None] + at_scores[..., None] * self.query
        yield self.x, at_runs.reshape(x.shape)
