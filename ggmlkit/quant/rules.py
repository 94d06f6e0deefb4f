"""How each type with one scale per block chooses its codes, bit for bit as its original tool did.

A rule maps float32 [block, group, weight] to `Blocks`. It keeps to elementwise NumPy and `columns`,
because `kernels.tracing` runs these same functions on vector registers.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from .layout import Array, Blocks

Rounding = Callable[[Array, int], Array]  # (values, the bias that will be stored) -> whole numbers


def columns(x: Array) -> list[Array]:
    return [x[..., index : index + 1] for index in range(x.shape[-1])]


def total(x: Array) -> Array:
    return reduce(np.add, columns(x))


def lowest(x: Array) -> Array:
    return reduce(np.minimum, columns(x))


def highest(x: Array) -> Array:
    return reduce(np.maximum, columns(x))


def peak(x: Array) -> Array:
    """The first value of the largest magnitude, with its sign. Adding zero turns -0 into 0."""
    return (
        reduce(lambda best, other: np.where(abs(other) > abs(best), other, best), columns(x)) + 0.0
    )


def ratio(top: Array | float, bottom: Array) -> Array:
    """The quotient, or 0 where the divisor is too small to have a reciprocal."""
    return np.where(abs(bottom) > 3e-39, top / bottom, 0.0)


def clip(x: Array, low: int, high: int) -> Array:
    clipped: Array = np.minimum(np.maximum(x, low), high)
    return clipped


def away(x: Array, bias: int) -> Array:
    """Halves go away from zero. Adding a full 0.5 would also round 0.49999997 up."""
    rounded: Array = np.trunc(x + np.copysign(0.49999997, x))
    return rounded


def upward(x: Array, bias: int) -> Array:
    """Halves go up. The bias is added first, which matters in the last bit."""
    rounded: Array = np.trunc(x + (bias + 0.5)) - bias
    return rounded


def symmetric(x: Array, *, limit: int) -> Blocks:
    """The largest magnitude becomes the code `limit` or `-limit`."""
    d = highest(abs(x)) / limit
    return Blocks(away(x * ratio(1.0, d), 0), d)


def signed_peak(x: Array, *, half: int, rounding: Rounding) -> Blocks:
    """The peak becomes the code `-half`, which has no positive twin."""
    d = peak(x) / -half
    return Blocks(np.minimum(rounding(x * ratio(1.0, d), half), half - 1), d)


def min_max(x: Array, *, top: int, rounding: Rounding) -> Blocks:
    """The codes 0 to `top` span the block from its least value to its greatest."""
    m = lowest(x)
    d = (highest(x) - m) / top
    return Blocks(np.minimum(rounding((x - m) * ratio(1.0, d), 0), top), d, m)


def llama2c(x: Array) -> Blocks:
    """As `symmetric`, but it divides, and halves go to even."""
    d = highest(abs(x)) / 127
    return Blocks(np.rint(ratio(x, d)), d)
