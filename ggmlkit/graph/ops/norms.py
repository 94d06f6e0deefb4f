"""Bringing each token's values to a standard size."""

from dataclasses import dataclass

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch
from .basic import Node


def _over_root_mean_square(x: Array, eps: float) -> Array:
    normed: Array = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + eps)
    return normed


@dataclass(eq=False)
class RmsNorm(Node):
    """Each run of len(gain) values over its root mean square, times the gain."""

    x: Node
    gain: Floats
    eps: float

    def _width(self) -> int:
        assert self.x.width % len(self.gain) == 0
        return self.x.width

    def formula(self, batch: Batch, x: Array) -> Array:
        runs = x.reshape(-1, len(self.gain))
        scaled: Array = _over_root_mean_square(runs, self.eps) * self.gain
        return scaled.reshape(x.shape)


@dataclass(eq=False)
class LayerNorm(Node):
    """x less its mean, over its standard deviation, times the gain, plus the bias."""

    x: Node
    gain: Floats
    bias: Floats
    eps: float

    def _width(self) -> int:
        assert self.x.width == len(self.gain) == len(self.bias)
        return self.x.width

    def formula(self, batch: Batch, x: Array) -> Array:
        centred = x - x.mean(axis=1, keepdims=True)
        normed: Array = _over_root_mean_square(centred, self.eps) * self.gain + self.bias
        return normed
