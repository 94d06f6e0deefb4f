"""The ops that bend each value, alone or by a gate."""

import math
from dataclasses import dataclass

import numpy as np

from ...quant import Array, Floats
from ..batch import Batch
from .basic import Node


def sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def silu(x: Array) -> Array:
    result: Array = x * sigmoid(x)
    return result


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


@dataclass(eq=False)
class Gelu(Node):
    x: Node
    exact: bool

    def formula(self, batch: Batch, x: Array) -> Array:
        return gelu(x, self.exact)


@dataclass(eq=False)
class ReluSquared(Node):
    x: Node

    def formula(self, batch: Batch, x: Array) -> Array:
        squares: Array = np.maximum(x, 0) ** 2
        return squares


@dataclass(eq=False)
class Clamp(Node):
    x: Node
    low: float
    high: float

    def formula(self, batch: Batch, x: Array) -> Array:
        return np.clip(x, self.low, self.high)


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


@dataclass(eq=False)
class GeGlu(_GatedUnit):
    exact: bool

    def formula(self, batch: Batch, gate: Array, up: Array) -> Array:
        gated: Array = gelu(gate, self.exact) * up
        return gated


@dataclass(eq=False)
class ClampedSwiGlu(_GatedUnit):
    slope: float
    limit: float

    def formula(self, batch: Batch, gate: Array, up: Array) -> Array:
        gate = np.minimum(gate, self.limit)
        up = np.clip(up, -self.limit, self.limit)
        gated: Array = gate * sigmoid(self.slope * gate) * (up + 1)
        return gated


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
