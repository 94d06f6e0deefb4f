"""Rotary positions, and the formulas by which they are stretched over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..graph import ops
from ..graph.ops import Node
from ..quant import Array
from .settings import SettingError
from .weights import Weights

BETA_FAST = 32.0
BETA_SLOW = 1.0


@dataclass(frozen=True)
class Rope:
    angles: Callable[[Weights], Node]  # layers that give the same function share its node
    halves: bool = False  # it pairs the halves of a head, and not neighbours

    def __call__(self, x: Node, head_size: int, w: Weights) -> Node:
        return ops.Rope(x, w.shared(self.angles), head_size, self.halves)


def frequencies(base: float, size: int) -> Array:
    """The angle for each position, of each pair of `size` values."""
    return np.array([math.pow(base, -pair / size) for pair in range(0, size, 2)])


def require_pairs(turned: int, head_size: int) -> None:
    if turned % 2 or turned > head_size:
        raise SettingError(f"rope cannot turn {turned} values of a head of {head_size} in pairs")


def yarn_amplitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0


def longrope_amplitude(factor: float, training_length: int) -> float:
    if factor <= 1:
        return 1.0
    return math.sqrt(1 + math.log(factor) / math.log(max(2, training_length)))


def llama3_ramp(base: float, size: int, context: int, low: float, high: float) -> Array:
    """It rises with the turns that a pair makes over the original context."""
    turns = context * frequencies(base, size) / math.tau
    ramp: Array = (turns - low) / (high - low) if high > low else 1.0 * (turns >= low)
    return ramp


def yarn_ramp(
    base: float, size: int, context: int, betas: tuple[float, float], truncate: bool
) -> Array:
    """It falls between the two pairs that make `betas` turns over the original context."""
    first, last = (size / 2 * math.log(context / turns / math.tau, base) for turns in betas)
    if truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    return 1 - (np.arange(size // 2) - first) / (last - first or 0.001)


def ramp_divisors(ramp: Array, factor: float) -> Array:
    """A pair keeps its frequency where the ramp is 1 or more, and is slowed in full at 0."""
    kept = np.clip(ramp, 0, 1)
    divisors: Array = 1 / (kept + (1 - kept) / factor)
    return divisors
