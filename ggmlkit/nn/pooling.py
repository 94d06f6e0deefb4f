"""The heads that give one answer for a whole text: a vector, or a score.

Every token of a text gets that answer as its row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar

import numpy as np

from ..graph import ops
from ..graph.ops import Node
from ..quant import Array
from .blocks import IDENTITY, Module
from .heads import Head
from .weights import Weight, Weights

SHORTEST = 1e-12  # a vector that is shorter is not stretched all the way
ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "identity": lambda x: x,
    "tanh": lambda x: ops.SoftCap(x, 1.0, x.width),
    "relu": lambda x: ops.Clamp(x, 0.0, math.inf),
    "gelu": partial(ops.Gelu, exact=True),
    "silu": lambda x: ops.Gate(x, x),
}


@dataclass(frozen=True)
class Dense(Module):
    matrix: Weight
    activation: str = "identity"

    def weights(self) -> list[Weight]:
        return [self.matrix]

    def __call__(self, x: Node, w: Weights) -> Node:
        return ACTIVATIONS[self.activation](w.linear(x, self.matrix.name))


class UnitLength(Module):
    def __call__(self, x: Node, w: Weights) -> Node:
        gains = np.full(x.width, x.width**-0.5, np.float32)
        return ops.RmsNorm(x, gains, SHORTEST**2 / x.width)


@dataclass(frozen=True)
class FirstValues(Module):
    count: int

    def __call__(self, x: Node, w: Weights) -> Node:
        return ops.Slice(x, 0, min(self.count, x.width))


class YesLessNo(Module):
    def __call__(self, x: Node, w: Weights) -> Node:
        yes, no = x.split(1, 1)
        return ops.Mix(yes, no, y_share=-1.0)


@dataclass(frozen=True, kw_only=True)
class PoolingHead(Head):
    output: ClassVar[str] = "result_embd_pooled"

    norm: Module = IDENTITY
    modes: Sequence[str]  # their results lie side by side. With none, each token keeps its own
    steps: Module = IDENTITY

    def weights(self) -> list[Weight]:
        return [*self.norm.weights(), *self.steps.weights()]

    def __call__(self, x: Node, w: Weights) -> Node:
        x = w.name("result_embd", self.norm(x, w))
        pooled: list[Node] = [ops.PoolTexts(x, mode) for mode in self.modes]
        return self.steps(reduce(ops.Join, pooled or [x]), w)


def _lengths(vectors: Array) -> Array:
    lengths: Array = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return lengths.clip(SHORTEST)


def degrees(loss: float) -> float:
    """The angle of an `EmbeddingHead`'s loss."""
    return math.degrees(2 * math.asin(min(1, math.sqrt(loss / 2))))


class EmbeddingHead(PoolingHead):
    """Its loss is one less the cosine of the angle between two vectors."""

    answers: ClassVar[str] = "vectors"
    nats: ClassVar[float] = 10.0

    @staticmethod
    def in_words(loss: float) -> str:
        return f"an angle of {degrees(loss):.2g} degrees"

    @staticmethod
    def loss(reference: Array, other: Array) -> float:
        chord = reference / _lengths(reference) - other / _lengths(other)
        return float(np.vdot(chord, chord) / 2)

    @staticmethod
    def _across(vectors: Array, answers: Array) -> Array:
        """The gradient of their products with the answers' directions."""
        lengths = _lengths(answers)
        directions = answers / lengths
        g: Array = (vectors - directions * np.vecdot(vectors, directions)[:, None]) / lengths
        return g

    @staticmethod
    def gradient(references: Array, answers: Array) -> Array:
        return EmbeddingHead._across(-references / _lengths(references), answers)

    @staticmethod
    def random_gradient(answers: Array, random: np.random.Generator) -> Array:
        return EmbeddingHead._across(random.standard_normal(answers.shape, np.float32), answers)


class RankingHead(PoolingHead):
    """Two documents change places as the gap between their scores does.

    So its loss is the most KL divergence that a score's change can give to their odds.
    """

    answers: ClassVar[str] = "scores"

    @staticmethod
    def in_words(loss: float) -> str:
        return f"a distance of {math.sqrt(8 * loss):.2g}"

    @staticmethod
    def loss(reference: Array, other: Array) -> float:
        return float(other[0] - reference[0]) ** 2 / 8

    @staticmethod
    def agreements(references: Array, answers: Array) -> Array:
        """Of each two documents, which comes first."""
        same: Array = (references > references.T) == (answers > answers.T)
        return same[np.triu_indices(len(same), 1)]

    @staticmethod
    def gradient(references: Array, answers: Array) -> Array:
        g: Array = (answers - references) / 4
        return g

    @staticmethod
    def random_gradient(answers: Array, random: np.random.Generator) -> Array:
        """Within a text they add up, so they have one sign."""
        return np.full_like(answers, 0.5)
