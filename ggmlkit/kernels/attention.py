"""Attention. The cache is kept in panels, so both of its products are the float tile of a matrix product.

keys:   [head, position // lanes, dimension, position % lanes]
values: [head, dimension // lanes, position, dimension % lanes]      where lanes is the width of a panel
"""

import numba
import numpy as np

from ..quant import Floats
from .compiler import Matrix, Work, call, floats_at, inline, integer_at, primitive
from .isa import host
from .steps import exp
from .vectors import Value

QUERIES = 12  # that go through the cache together


@primitive()
def _put_half(address: Value, number: Value) -> None:
    address.store(host().narrow(number))


@primitive(numba.float32)
def _larger(a: Value, b: Value) -> Value:
    return a.apply("maxnum", b)


def cache_shapes(heads: int, size: int, lanes: int, capacity: int) -> list[tuple[int, ...]]:
    return [(heads, capacity // lanes, size, lanes), (heads * -(-size // lanes), capacity, lanes)]


def scratch_bytes(size: int, lanes: int, capacity: int) -> int:
    return 4 * QUERIES * (2 * (size + lanes) + capacity + 1)


@inline
def _put(array: int, index: int, number: np.float32, item: int) -> None:
    if item == 2:
        _put_half(array + 2 * index, number)
    else:
        floats_at(array + 4 * index, 1, 1)[0, 0] = number


def remember(work: Work, k: Matrix, v: Matrix, layer: int, size: int, lanes: int, item: int) -> None:
    keys, values = integer_at(work.cache + 16 * layer), integer_at(work.cache + 16 * layer + 8)
    panels = (size + lanes - 1) // lanes
    for token in range(work.first, work.stop):
        position = work.position + token
        for head in range(k.shape[1] // size):
            key, value = k[token, head * size :], v[token, head * size :]
            start = (head * work.capacity + position - position % lanes) * size + position % lanes
            for n in range(size):
                _put(keys, start + n * lanes, key[n], item)
            for panel in range(panels):
                start = ((head * panels + panel) * work.capacity + position) * lanes
                for n in range(min(lanes, size - panel * lanes)):
                    _put(values, start + n, value[panel * lanes + n], item)


@inline
def _softmax(scores: Floats, first: int, stop: int) -> np.float32:
    """Exponentials within the range and zeros outside. Dividing by their sum is left to the caller."""
    seen = scores[first:stop]
    largest, total = seen[0], np.float32(0)
    for n in range(len(seen)):
        largest = _larger(largest, seen[n])
    for n in range(len(seen)):
        seen[n] = exp(seen[n] - largest)
        total += seen[n]
    scores[:first].fill(0)
    scores[stop:].fill(0)
    return total


def attend(
    work: Work,
    out: Matrix,
    q: Matrix,
    layer: int,
    size: int,
    lanes: int,
    item: int,
    sharing: int,
    window: int,
    tile: int,
) -> None:
    """One key/value head, for the `sharing` query heads of each token."""
    panels = (size + lanes - 1) // lanes
    keys = integer_at(work.cache + 16 * layer) + work.piece * work.capacity * size * item
    values = integer_at(work.cache + 16 * layer + 8) + work.piece * panels * work.capacity * lanes * item
    for batch in range(work.first * sharing, work.stop * sharing, QUERIES):
        count = min(QUERIES, work.stop * sharing - batch)
        oldest = max(0, work.position + batch // sharing + 1 - window) // lanes * lanes
        length = work.position + (batch + count - 1) // sharing + 1 - oldest
        span = (length + lanes - 1) // lanes * lanes
        scores = floats_at(work.scratch, count, span)
        mixed = floats_at(work.scratch + 4 * count * span, count, panels * lanes)
        queries = floats_at(work.scratch + 4 * count * (span + panels * lanes), count, size)
        totals = floats_at(work.scratch + 4 * count * (span + panels * lanes + size), 1, count)[0]
        scores.fill(0)
        mixed.fill(0)
        scale = np.float32(1 / np.sqrt(size))
        for n in range(count):
            query = q[(batch + n) // sharing, (work.piece * sharing + (batch + n) % sharing) * size :]
            for d in range(size):
                queries[n, d] = query[d] * scale
        for start in range(0, span, lanes):
            panel = keys + (oldest + start) * size * item
            call(tile, scores[0, start:].ctypes.data, 4 * span, panel, queries.ctypes.data, 4 * size, count, 0, 0, size)
        for n in range(count):
            stop = work.position + (batch + n) // sharing + 1 - oldest
            totals[n] = _softmax(scores[n], max(0, stop - window), stop)
        for start in range(panels):
            panel, place = (
                values + (start * work.capacity + oldest) * lanes * item,
                mixed[0, start * lanes :].ctypes.data,
            )
            call(tile, place, 4 * panels * lanes, panel, scores.ctypes.data, 4 * span, count, 0, 0, length)
        for n in range(count):
            result = out[(batch + n) // sharing, (work.piece * sharing + (batch + n) % sharing) * size :]
            for d in range(size):
                result[d] = mixed[n, d] / totals[n]
