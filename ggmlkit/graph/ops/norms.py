"""Bringing each token's values to a standard size."""

from dataclasses import dataclass

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch
from .basic import Gradients, Node


def _over_root_mean_square(x: Array, eps: float) -> Array:
    normed: Array = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + eps)
    return normed


def norm_gradient(g: Array, x: Array, eps: float) -> Array:
    """Of `x` over its root mean square, along the last axis."""
    squares = np.mean(x * x, axis=-1, keepdims=True) + eps
    along = np.mean(g * x, axis=-1, keepdims=True) / squares
    at_x: Array = (g - x * along) / np.sqrt(squares)
    return at_x


@dataclass(eq=False)
class RmsNorm(Node):
    """Each run of values over its root mean square, times the gain.

    A run is as long as a row of the gain. If that has several rows, the runs take them in turn.
    """

    x: Node
    gain: Floats
    eps: float

    def _width(self) -> int:
        assert self.x.width % self.gain.size == 0
        return self.x.width

    @property
    def gains(self) -> Floats:
        return np.atleast_2d(self.gain)

    def formula(self, batch: Batch, x: Array) -> Array:
        runs = _over_root_mean_square(x.reshape(-1, self.gains.shape[1]), self.eps)
        scaled: Array = runs.reshape(-1, self.gain.size) * self.gain.ravel()
        return scaled.reshape(x.shape)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        size = self.gains.shape[1]
        scaled = g.reshape(-1, self.gain.size) * self.gain.ravel()
        at_runs = norm_gradient(scaled.reshape(-1, size), x.reshape(-1, size), self.eps)
        yield self.x, at_runs.reshape(x.shape)


@dataclass(eq=False)
class ClipLength(Node):
    """Each run of `size` values, shortened to the limit if it is longer."""

    x: Node
    size: int
    limit: float

    def _width(self) -> int:
        assert self.x.width % self.size == 0
        return self.x.width

    def formula(self, batch: Batch, x: Array) -> Array:
        runs = x.reshape(-1, self.size)
        lengths = np.linalg.norm(runs, axis=1, keepdims=True)
        clipped: Array = runs * np.minimum(self.limit / (lengths + 1e-6), 1)
        return clipped.reshape(x.shape)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        runs = x.reshape(-1, self.size)
        at_runs = g.reshape(runs.shape)
        is_clipped = np.linalg.norm(runs, axis=1, keepdims=True) > self.limit
        clipped = norm_gradient(at_runs, runs, 1e-12) * (self.limit / self.size**0.5)
        yield self.x, np.where(is_clipped, clipped, at_runs).reshape(x.shape)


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

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        centred = x - x.mean(axis=1, keepdims=True)
        at_centred = norm_gradient(g * self.gain, centred, self.eps)
        yield self.x, at_centred - at_centred.mean(axis=1, keepdims=True)
