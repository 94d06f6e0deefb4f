"""Figures on a tensor's values, gathered tile by tile."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..checkpoint import Tensor
from ..quant import Array


def finite_tiles(tensor: Tensor) -> Iterator[tuple[Array, Array]]:
    """Each tile's finite values as float64, and all its values."""
    for values in map(np.ravel, tensor.decoded_pieces()):
        finite = np.isfinite(values)
        yield (values if finite.all() else values[finite]).astype(np.float64), values


def statistics(tensor: Tensor) -> dict[str, Any]:
    """min, max, mean and std are of the finite values, and None if there are none."""
    count = nans = 0
    mean = 0.0
    spread = 0.0
    low = math.inf
    high = -math.inf
    for finite, values in finite_tiles(tensor):
        nans += int(np.isnan(values).sum()) if len(finite) < len(values) else 0
        if len(finite):
            with np.errstate(all="ignore"):
                shift = float(finite.mean()) - mean
                total = count + len(finite)
                spread += (
                    float(finite.var()) * len(finite) + shift * shift * count * len(finite) / total
                )
            mean = mean + shift * len(finite) / total
            count = total
            low = min(low, float(finite.min()))
            high = max(high, float(finite.max()))
    figures = {"min": low, "max": high, "mean": mean, "std": math.sqrt(spread / max(1, count))}
    return {key: value if count else None for key, value in figures.items()} | {
        "nan": nans,
        "inf": tensor.size - count - nans,
    }


def histogram(tensor: Tensor, low: float, high: float, bins: int) -> tuple[Array, Array]:
    """Counts, and the edges of their bins."""
    if math.isfinite(high - low) and high > low:
        edges = np.linspace(low, high, bins + 1)
    else:
        edges = np.array([low, high])
    counts = sum(
        (np.histogram(finite, edges)[0] for finite, _ in finite_tiles(tensor)),
        np.zeros(len(edges) - 1, int),
    )
    return counts, edges
