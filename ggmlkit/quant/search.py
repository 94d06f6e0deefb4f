"""The rules that search: fit each group by weighted least squares, then quantise the fits.

`w` is each weight's importance. Without it large weights count for more, since they matter more to
a model's output. With `steps` of 0 a block is one group, whose fit is stored as it is. Like
`rules`, this is traced.
"""

from collections.abc import Callable, Iterable
from functools import singledispatch
from itertools import product
from typing import Any

import numpy as np

from .digits import Digits
from .lattices import Lattice
from .layout import Array, Blocks
from .rules import clip, highest, lowest, peak, ratio, total


def stretches(first: float, last: float, count: int) -> tuple[float, ...]:
    """How far to stretch a group's range beyond the codes' range, in codes."""
    return tuple(np.linspace(first, last, count).tolist())


def _best(candidates: Iterable[tuple[Array, ...]]) -> list[Array]:
    """Of tuples (score, *values), the values with the highest score, for each group by itself."""
    remaining = iter(candidates)
    best = list(next(remaining))
    for candidate in remaining:
        better = candidate[0] > best[0]
        best = [np.where(better, new, old) for new, old in zip(candidate, best)]
    return best[1:]


def _as_float16(scale: Array) -> Array:
    return scale.astype(np.float16).astype(np.float32)


def _block_maximum(x: Array) -> Array:
    largest: Array = np.maximum.reduce(x, axis=1, keepdims=True)
    return largest


@singledispatch
def block_total(x: Any) -> Any:
    """Of a value for each group. Neighbours are added first, as in `kernels.tracing`'s own."""
    while x.shape[1] > 1:
        x = x[:, 0::2] + x[:, 1::2]
    return x


def _importance(x: Array) -> Array:
    weights: Array = np.sqrt(total(x * x) / x.shape[-1]) + abs(x)
    return weights


def by_size(x: Array, w: Array, bits: float) -> Array:
    """A fit clips large weights, and those errors add up. So they count for more, and most where
    the codes are fewest.
    """
    evenness = 1 if bits < 3 else 2
    squares = x * x
    mean = block_total(total(squares)) / (x.shape[1] * x.shape[2])
    weights: Array = w * np.sqrt(evenness * mean + squares)
    return weights


def with_minimum(
    x: Array, w: Array | None = None, *, top: int, steps: int, stretches: tuple[float, ...],
    as_stored: Callable[[Array], Array] = _as_float16,
) -> Blocks:  # fmt: skip
    """value = d * scale * code - m * min, with codes up to `top`, and scales and mins up to
    `steps`.
    """
    w = _importance(x) if w is None else w
    wx = w * x
    sum_w = total(w)
    sum_x = total(wx)
    low = np.minimum(lowest(x), 0.0)
    spread = (x - low) * ratio(1.0, highest(x) - low)

    def fit(stretch: float) -> tuple[Array, Array, Array]:
        q = clip(np.rint(spread * (top + stretch)), 0, top)
        wq = w * q
        sum_q = total(wq)
        sum_qq = total(wq * q)
        sum_qx = total(wx * q)
        determinant = sum_w * sum_qq - sum_q * sum_q
        shift = np.maximum(ratio(sum_q * sum_qx - sum_qq * sum_x, determinant), 0.0)
        shift = np.where(determinant > 1e-6 * sum_w * sum_qq, shift, -low)  # all codes are alike
        scale = np.maximum(ratio(sum_qx + shift * sum_q, sum_qq), 0.0)
        return scale * sum_qx - shift * sum_x, scale, shift

    def codes(scale: Array, shift: Array) -> Array:
        return clip(np.rint((x + shift) * ratio(1.0, scale)), 0, top)

    scale, shift = _best(map(fit, stretches))
    if not steps:
        d = as_stored(scale)
        m = as_stored(shift)
        return Blocks(codes(d, m), d, -m)
    d = as_stored(_block_maximum(scale) / steps)
    m = as_stored(_block_maximum(shift) / steps)

    def rounded(scale_up: int, min_up: int) -> tuple[Array, Array, Array]:
        scales = np.minimum(np.trunc(ratio(scale, d)) + scale_up, steps)
        mins = np.minimum(np.trunc(ratio(shift, m)) + min_up, steps)
        miss = d * scales * codes(d * scales, m * mins) - m * mins - x
        return -total(w * miss * miss), scales, mins

    scales, mins = _best(rounded(*ups) for ups in product((0, 1), repeat=2))
    return Blocks(codes(d * scales, m * mins), d, m, scales, mins)


def centred(
    x: Array, w: Array | None = None, *, nearest: Callable[[Array], Array], half: int, steps: int,
    stretches: tuple[float, ...], as_stored: Callable[[Array], Array] = _as_float16,
) -> Blocks:  # fmt: skip
    """value = d * scale * code, with the `nearest` codes from `-half`, and scales from `-steps`."""
    w = _importance(x) if w is None else w
    wx = w * x
    unit = ratio(-1.0, peak(x))

    def codes(multiplier: Array) -> Array:
        return nearest(x * multiplier)

    def fit(stretch: float) -> tuple[Array, Array]:
        q = codes(unit * (half + stretch))
        sum_qx = total(wx * q)
        scale = ratio(sum_qx, total(w * q * q))
        return scale * sum_qx, scale

    (scale,) = _best(map(fit, stretches))
    if not steps:
        return Blocks(codes(ratio(1.0, as_stored(scale))), as_stored(scale))
    most = _block_maximum(scale)
    least = -_block_maximum(-scale)
    d = as_stored(np.where(most > -least, most, least) / -steps)

    def rounded(up: int) -> tuple[Array, Array]:
        scales = clip(np.rint(ratio(scale, d) - 0.5) + up, -steps, steps - 1)
        miss = d * scales * codes(ratio(1.0, d * scales)) - x
        return -total(w * miss * miss), scales

    (scales,) = _best(map(rounded, (0, 1)))
    return Blocks(codes(ratio(1.0, d * scales)), d, scales=scales)


def power_of_two(x: Array, w: Array | None = None, *, nearest: Callable[[Array], Array]) -> Blocks:
    """value = d * code, where the codes reach 12.

    Of two powers for d, the smaller may clip the peak.
    """
    below_peak = np.spacing(np.maximum(abs(peak(x)), 2.0**-100)) * 2.0**23

    def fit(share: float) -> tuple[Array, Array]:
        d = below_peak * share
        miss = d * nearest(x / d) - x
        return -total(miss * miss if w is None else w * miss * miss), d

    (d,) = _best(map(fit, (1 / 8, 1 / 4)))
    return Blocks(nearest(x / d), d)


def on_lattice(
    x: Array, w: Array | None = None, *, lattice: Lattice, stretches: tuple[float, ...],
    regrown: float,
) -> Blocks:  # fmt: skip
    """value = d * scale * code, with odd scales.

    The closest fit on a coarse grid is smaller than the weights, and so is every product with it.
    `regrown` is the share of that which d makes up for.
    """
    w = _importance(x) if w is None else w
    wx = w * x
    energy = total(wx * x)
    sizes = abs(lattice.entries.astype(float))
    # Between the scale that suits the group's energy, and the one that just reaches its peak.
    by_energy = np.sqrt(ratio(energy, total(w))) / float(np.sqrt(np.mean(sizes * sizes)))
    guess = np.sqrt(by_energy * highest(abs(x)) / float(sizes.max()))

    def codes(scale: Array) -> Array:
        return lattice.nearest(x * ratio(1.0, scale), w)

    def fit(stretch: float) -> tuple[Array, Array]:
        q = codes(guess * stretch)
        sum_qx = total(wx * q)
        scale = ratio(sum_qx, total(w * q * q))
        return scale * sum_qx, scale

    (scale,) = _best(map(fit, stretches))
    d = _block_maximum(scale) / lattice.greatest_scale

    scales = lattice.nearest_scales(ratio(scale, d))
    q = codes(d * scales)
    overlap = block_total(scales * total(wx * q))
    closest = ratio(overlap, block_total(scales * scales * total(w * q * q)))
    unshrunk = ratio(block_total(energy), overlap)
    d = closest + regrown * (unshrunk - closest)
    return Blocks(q, lattice.as_stored(d), scales=scales)


def few_levels(x: Array, w: Array | None = None, *, digits: Digits) -> Blocks:
    """value = d * code. Weights that were trained in such levels come back as they are."""
    w = _importance(x) if w is None else w
    wx = w * x

    def fit(d: Array, rounds: int) -> tuple[Array, Array]:
        for _ in range(rounds):
            q = digits.nearest(x * ratio(1.0, d))
            sum_qx = block_total(total(wx * q))
            d = ratio(sum_qx, block_total(total(w * q * q)))
        return d * sum_qx, d

    mean = block_total(total(abs(x))) / digits.block
    peak = _block_maximum(highest(abs(x)))
    fits = [fit(peak, 1), fit(mean * 1.6, 2)]
    if digits.greatest > 1:  # the side with two levels may be either
        fits += [fit(peak / 2, 1), fit(peak / -2, 1), fit(mean * -1.6, 2)]
    (d,) = map(digits.as_stored, _best(fits))
    return Blocks(digits.nearest(x * ratio(1.0, d)), d)
