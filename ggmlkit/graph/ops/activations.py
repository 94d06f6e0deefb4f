"""The ops that bend each value, alone or by a gate."""

import math
from dataclasses import dataclass

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch
from .basic import Gradients, Node


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def silu(x: Array) -> Array:
    result: Array = x * sigmoid(x)
    return result


def sigmoid_slope(x: Array) -> Array:
    share = sigmoid(x)
    slope: Array = share * (1 - share)
    return slope


def silu_slope(x: Array) -> Array:
    share = sigmoid(x)
    slope: Array = share * (1 + x * (1 - share))
    return slope


def softmax(x: Array) -> Array:
    odds = np.exp(x - x.max(axis=-1, keepdims=True))
    shares: Array = odds / odds.sum(axis=-1, keepdims=True)
    return shares


def softmax_gradient(g: Array, shares: Array) -> Array:
    at_scores: Array = shares * (g - np.vecdot(g, shares)[..., None])
    return at_scores


def _erf(x: Array) -> Array:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7. NumPy has none."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = 1.061405429 * t
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    result: Array = np.copysign(1 - series * np.exp(-x * x), x)
    return result


def gelu(x: Array, exact: bool) -> Array:
    """x times the normal distribution function of x: exactly, or by the approximation with tanh."""
    if exact:
        curve = _erf(x / math.sqrt(2))
    else:
        curve = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    result: Array = 0.5 * x * (1 + curve)
    return result


def gelu_slope(x: Array, exact: bool) -> Array:
    root = math.sqrt(2 / math.pi)
    if exact:
        curve = _erf(x / math.sqrt(2))
        steepness = root * np.exp(-0.5 * x * x)
    else:
        curve = np.tanh(root * (x + 0.044715 * x * x * x))
        steepness = (1 - curve * curve) * (root + root * 3 * 0.044715 * x * x)
    slope: Array = 0.5 * (1 + curve + x * steepness)
    return slope


@dataclass(eq=False)
class Gelu(Node):
    x: Node
    exact: bool

    def formula(self, batch: Batch, x: Array) -> Array:
        return gelu(x, self.exact)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, g * gelu_slope(x, self.exact)


@dataclass(eq=False)
class ReluSquared(Node):
    x: Node

    def formula(self, batch: Batch, x: Array) -> Array:
        squares: Array = np.maximum(x, 0) ** 2
        return squares

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, 2 * g * np.maximum(x, 0)


@dataclass(eq=False)
class Clamp(Node):
    x: Node
    low: float
    high: float

    def formula(self, batch: Batch, x: Array) -> Array:
        return np.clip(x, self.low, self.high)

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, g * ((x > self.low) & (x < self.high))


@dataclass(eq=False)
class SoftCap(Node):
    """cap * tanh(x / cap), of the first `count` values."""

    x: Node
    cap: float
    count: int

    def _width(self) -> int:
        assert self.count <= self.x.width
        return self.count

    def formula(self, batch: Batch, x: Array) -> Array:
        capped: Array = self.cap * np.tanh(x[:, : self.count] / self.cap)
        return capped

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        slope = 1 - np.tanh(x[:, : self.count] / self.cap) ** 2
        yield self.x, np.pad(g * slope, [(0, 0), (0, self.x.width - self.count)])


@dataclass(eq=False)
class _GatedUnit(Node):
    gate: Node
    up: Node

    def _width(self) -> int:
        assert self.gate.width == self.up.width
        return self.gate.width


@dataclass(eq=False)
class SwiGlu(_GatedUnit):
    def formula(self, batch: Batch, gate: Array, up: Array) -> Array:
        gated: Array = silu(gate) * up
        return gated

    def gradient(self, batch: Batch, g: Array, gate: Array, up: Array) -> Gradients:
        yield self.gate, g * up * silu_slope(gate)
        yield self.up, g * silu(gate)


@dataclass(eq=False)
class GeGlu(_GatedUnit):
    exact: bool

    def formula(self, batch: Batch, gate: Array, up: Array) -> Array:
        gated: Array = gelu(gate, self.exact) * up
        return gated

    def gradient(self, batch: Batch, g: Array, gate: Array, up: Array) -> Gradients:
        yield self.gate, g * up * gelu_slope(gate, self.exact)
        yield self.up, g * gelu(gate, self.exact)


@dataclass(eq=False)
class ClampedSwiGlu(_GatedUnit):
    slope: float
    limit: float

    def formula(self, batch: Batch, gate: Array, up: Array) -> Array:
        gate = np.minimum(gate, self.limit)
        up = np.clip(up, -self.limit, self.limit)
        gated: Array = gate * sigmoid(self.slope * gate) * (up + 1)
        return gated

    def gradient(self, batch: Batch, g: Array, gate: Array, up: Array) -> Gradients:
        steep = self.slope * np.minimum(gate, self.limit)
        factor = np.clip(up, -self.limit, self.limit) + 1
        yield self.gate, g * factor * silu_slope(steep) * (gate < self.limit)
        yield self.up, g * silu(steep) / self.slope * (abs(up) < self.limit)


@dataclass(eq=False)
class Gate(Node):
    """x * sigmoid(gate). The gate has a value for each of x's, or one for them all."""

    x: Node
    gate: Node

    def _width(self) -> int:
        assert self.gate.width in (1, self.x.width)
        return self.x.width

    @property
    def shared(self) -> bool:
        return self.gate.width == 1

    def formula(self, batch: Batch, x: Array, gate: Array) -> Array:
        gated: Array = x * sigmoid(gate)
        return gated

    def gradient(self, batch: Batch, g: Array, x: Array, gate: Array) -> Gradients:
        yield self.x, g * sigmoid(gate)
        by_gate = (g * x).reshape(len(x), self.gate.width, -1).sum(axis=2)
        yield self.gate, by_gate * sigmoid_slope(gate)


@dataclass(eq=False)
class GatedAdd(Node):
    """x plus a share of y, which the first values of `control` choose for each head."""

    x: Node
    y: Node
    control: Node
    gates: Floats  # [heads, values of control]
    gain: float

    def formula(self, batch: Batch, x: Array, y: Array, control: Array) -> Array:
        heads, channels = self.gates.shape
        shares = self.gain * sigmoid(control[:, :channels] @ self.gates.T)
        total: Array = x + shares.repeat(self.width // heads, axis=1) * y
        return total

    def gradient(self, batch: Batch, g: Array, x: Array, y: Array, control: Array) -> Gradients:
        heads, channels = self.gates.shape
        logits = control[:, :channels] @ self.gates.T
        yield self.x, g
        yield self.y, g * self.gain * sigmoid(logits).repeat(self.width // heads, axis=1)
        by_head = (g * y).reshape(len(g), heads, -1).sum(axis=2)
        at_control = np.zeros_like(control)
        at_control[:, :channels] = self.gain * by_head * sigmoid_slope(logits) @ self.gates
        yield self.control, at_control
