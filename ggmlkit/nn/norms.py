"""The norms of a layer."""

from dataclasses import dataclass

import numpy as np

from ..graph import ops
from ..graph.ops import Node
from .blocks import Module
from .weights import Weight, Weights


@dataclass(frozen=True)
class RmsNorm(Module):
    """Of each run of values as long as the gain: the whole row, or each head."""

    gain: Weight
    eps: float
    runs: int = 1  # that each have their own part of the gain

    def weights(self) -> list[Weight]:
        return [self.gain]

    def __call__(self, x: Node, w: Weights) -> Node:
        return ops.RmsNorm(x, w.values(self.gain.name).reshape(self.runs, -1), self.eps)


@dataclass(frozen=True)
class UnlearnedRmsNorm(Module):
    size: int
    eps: float
    gain: float = 1.0

    def __call__(self, x: Node, w: Weights) -> Node:
        return ops.RmsNorm(x, np.full(self.size, self.gain, np.float32), self.eps)


@dataclass(frozen=True)
class LayerNorm(Module):
    gain: Weight
    eps: float

    def weights(self) -> list[Weight]:
        return [self.gain]

    def __call__(self, x: Node, w: Weights) -> Node:
        name = self.gain.name
        bias = w.values(f"{name}.bias") if self.gain.bias else np.zeros(x.width, np.float32)
        return ops.LayerNorm(x, w.values(name), bias, self.eps)
