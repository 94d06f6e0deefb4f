"""The two ends of a model: from tokens to the residual stream, and from that to its answer."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..graph import ops
from ..graph.batch import POSITIONS, TYPES
from ..graph.ops import Node
from ..graph.ops.activations import softmax
from ..quant import Array
from ..text.sampling import log_softmax
from .blocks import IDENTITY, Module
from .weights import Weight, Weights


@dataclass(frozen=True)
class Embedding:
    table: Weight
    scale: float = 1.0
    positions: Weight | None = None  # a learned table of them
    norm: Module = IDENTITY

    def weights(self) -> list[Weight]:
        positions = [self.positions] if self.positions else []
        return [self.table, *positions, *self.norm.weights()]

    def __call__(self, w: Weights) -> Node:
        x = ops.Embed(w[self.table.name]) * self.scale
        if self.positions:
            x = ops.AddPositions(x, w.values(self.positions.name))
        return self.norm(x, w)


@dataclass(frozen=True)
class TypedEmbedding(Embedding):
    """BERT's. A token gains a row for its type, and perhaps one for its position in its text."""

    types: Weight | None = None

    def weights(self) -> list[Weight]:
        return [*super().weights(), *filter(None, [self.types])]

    def __call__(self, w: Weights) -> Node:
        x: Node = ops.Embed(w[self.table.name])
        for table, by in ((self.types, TYPES), (self.positions, POSITIONS)):
            if table:
                x += ops.Lookup(w[table.name], by)
        return self.norm(x, w)


class Head(Module):
    """It turns the last layer's result into a model's answer, and knows how far apart two are."""

    output: ClassVar[str]  # the name of that answer in the graph
    answers: ClassVar[str]  # and in words
    nats: ClassVar[float] = 1.0  # of KL divergence, that do about the harm of a loss of 1

    @staticmethod
    def in_words(loss: float) -> str:
        raise NotImplementedError

    @staticmethod
    def loss(reference: Array, other: Array) -> float:
        """The distance of one answer from a reference's."""
        raise NotImplementedError

    @staticmethod
    def agreements(references: Array, answers: Array) -> Array:
        """For each choice that would be made by them, whether it is the same."""
        same: Array = references.argmax(axis=1) == answers.argmax(axis=1)
        return same

    @staticmethod
    def gradient(references: Array, answers: Array) -> Array:
        """Of each answer's distance from its reference."""
        raise NotImplementedError

    @staticmethod
    def random_gradient(answers: Array, random: np.random.Generator) -> Array:
        """For each answer, a vector whose covariance is the curvature of the distance from it."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class LanguageHead(Head):
    """The logits of the next token."""

    output: ClassVar[str] = "result_output"
    answers: ClassVar[str] = "logits"

    norm: Module
    matrix: Weight  # where it is optional and absent, the embedding serves
    bias: Weight | None = None
    input_scale: float = 1.0
    cap: float | None = None  # a soft cap on the logits
    token_count: int | None = None  # if the matrix has rows of padding, which the cap drops

    def weights(self) -> list[Weight]:
        bias = [self.bias] if self.bias else []
        return [*self.norm.weights(), self.matrix, *bias]

    def __call__(self, x: Node, w: Weights) -> Node:
        x = w.name("result_norm", self.norm(x, w))
        matrix = w["output"] if "output" in w else w["token_embd"]
        logits = (x * self.input_scale) @ matrix
        if self.bias:
            logits = ops.Bias(logits, w.values("output.bias"))
        if self.cap:
            logits = ops.SoftCap(logits, self.cap, self.token_count or logits.width)
        return logits

    @staticmethod
    def in_words(loss: float) -> str:
        return f"a KL of {loss:.2g}"

    @staticmethod
    def loss(reference: Array, other: Array) -> float:
        """KL(reference || other) in nats."""
        theirs = log_softmax(reference)
        ours = log_softmax(other)
        return max(0.0, float((np.exp(theirs) * (theirs - ours)).sum()))

    @staticmethod
    def gradient(references: Array, answers: Array) -> Array:
        g: Array = softmax(answers) - softmax(references)
        return g

    @staticmethod
    def random_gradient(answers: Array, random: np.random.Generator) -> Array:
        """A sampled label would do too, but a random sign for each token varies far less."""
        shares = softmax(answers)
        bits = np.unpackbits(np.frombuffer(random.bytes(answers.size // 8 + 1), np.uint8))
        signs = 1 - 2 * bits[: answers.size].view(np.int8).reshape(answers.shape)
        g: Array = np.sqrt(shares) * signs
        g -= shares * g.sum(axis=1, keepdims=True)
        return g
