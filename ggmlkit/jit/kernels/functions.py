"""Elementary functions of float32 vectors. The C library's take one number at a time."""

import math
from collections.abc import Sequence

from ..compiler.vectors import F32, I16, I32, Value

LOWEST = -3e38  # it stands for minus infinity where that would make NaN
_EXP_SERIES = (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)
_TAIL_SERIES = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530, 0.0)
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.apply("fmuladd", x, coefficient)
    return total


def exp(x: Value) -> Value:
    """e^x as 2^n e^r."""
    bounded = x.at_least(-87).at_most(88)
    # 1.5 * 2^23: adding it leaves n in the low bits.
    shifted = bounded.apply("fmuladd", 1.442695041, 12582912.0)
    n = shifted - 12582912.0
    # Ln 2 in two parts.
    r = n.apply("fmuladd", 2.12194440e-4, n.apply("fmuladd", -0.693359375, bounded))
    power = ((shifted.view(I32) + 127) << 23).view(F32)
    return (x < -87).select(x.like(0), _polynomial(r, _EXP_SERIES) * power)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(x * -1))


def silu(x: Value) -> Value:
    return x / (1 + exp(x * -1))


def softplus(x: Value) -> Value:
    """log(1 + e^x). The quotient makes up for the digits of a small e^x that the sum drops."""
    small = exp(x)
    rounded = 1 + small
    logarithm = rounded.equals(1).select(small, rounded.apply("log") * (small / (rounded - 1)))
    return (x > 20).select(x, logarithm)


def soft_capped(x: Value, cap: Value) -> Value:
    """cap * tanh(x / cap), since tanh(z) = 2 sigmoid(2z) - 1."""
    return (cap + cap) * sigmoid(x * (2 / cap)) - cap


def gelu(x: Value, *, exact: bool) -> Value:
    """The exact one takes the normal tail from Abramowitz and Stegun's formula 26.2.17, which is
    within 7.5e-8.
    """
    if not exact:
        return x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
    density = 0.3989422804 * exp(-0.5 * x * x)
    tail = density * _polynomial(1 / (1 + 0.2316419 * x.apply("fabs")), _TAIL_SERIES)
    return x * (x < 0).select(tail, 1 - tail)


def inverse_root(x: Value) -> Value:
    return 1 / x.apply("sqrt")


def to_bf16(x: Value) -> Value:
    """Its bits, with ties to even."""
    bits = x.view(I32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)
