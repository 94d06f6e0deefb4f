"""Attention. The cache is kept in panels, so both of its products are the float tile of a matrix product.

keys:   [head, slot // lanes, dimension, slot % lanes]
values: [head, dimension // lanes, slot, dimension % lanes]      where lanes is the width of a panel

A position's slot is the position itself, until a layer with a window has filled its ring and starts again.
"""

import numba
import numpy as np

from ..quant import Floats
from .compiler import Matrix, Vector, Work, call, floats_at, inline, integer_at, primitive
from .isa import host
from .steps import exp, soft_capped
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


@inline
def _place(work: Work, kv_heads: int) -> tuple[int, int]:
    """The task's head in the cache, and what to add to a token's number for its position."""
    sequence = 0 if work.stride else work.first
    return sequence * kv_heads + work.piece, work.position - sequence


def remember(work: Work, k: Matrix, v: Matrix, layer: int, ring: int, size: int, lanes: int, item: int) -> None:
    """One key/value head of each token."""
    keys, values = integer_at(work.cache + 16 * layer), integer_at(work.cache + 16 * layer + 8)
    panels, slots = (size + lanes - 1) // lanes, min(work.capacity, ring)
    head, origin = _place(work, k.shape[1] // size)
    for token in range(work.first, work.stop):
        slot = (origin + token) % slots
        key, value = k[token, work.piece * size :], v[token, work.piece * size :]
        start = (head * slots + slot - slot % lanes) * size + slot % lanes
        for n in range(size):
            _put(keys, start + n * lanes, key[n], item)
        for panel in range(panels):
            start = ((head * panels + panel) * slots + slot) * lanes
            for n in range(min(lanes, size - panel * lanes)):
                _put(values, start + n, value[panel * lanes + n], item)


@inline
def _adjust(scores: Floats, cap: float, slope: np.float32) -> None:
    """The soft cap and ALiBi, on the scores of the keys that a query sees. The last key is its own."""
    if cap:
        for n in range(len(scores)):
            scores[n] = soft_capped(scores[n], cap)
    if slope:
        for n in range(len(scores)):
            scores[n] -= slope * np.float32(len(scores) - 1 - n)


@inline
def _softmax(scores: Floats, first: int, stop: int, sink: np.float32) -> np.float32:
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
    with_sink: np.float32 = total + exp(sink - largest)
    return with_sink


@inline
def _score(
    scores: Floats, queries: Floats, keys: int, oldest: int, slots: int, lanes: int, item: int, tile: int
) -> None:
    """scores += queries . keys, a panel of positions at a time."""
    (count, span), size = scores.shape, queries.shape[1]
    for start in range(0, span, lanes):
        panel = keys + (oldest + start) % slots * size * item
        call(tile, scores[0, start:].ctypes.data, 4 * span, panel, queries.ctypes.data, 4 * size, count, 0, 0, size)


@inline
def _weigh(
    mixed: Floats, odds: Floats, values: int, oldest: int, length: int, slots: int, lanes: int, item: int, tile: int
) -> None:
    """mixed += odds . values, a panel of dimensions at a time, and in runs that stop where the ring does."""
    count, width = mixed.shape
    for start in range(0, width, lanes):
        place, done = mixed[0, start:].ctypes.data, 0
        while done < length:
            slot = (oldest + done) % slots
            run, panel = min(length - done, slots - slot), values + (start * slots + slot * lanes) * item
            call(tile, place, 4 * width, panel, odds.ctypes.data, 4 * odds.shape[1], count, 0, done, run)
            done += run


def attend(
    work: Work, out: Matrix, q: Matrix, layer: int, ring: int, size: int, lanes: int, item: int,
    sharing: int, window: int, scale: float, cap: float, slopes: Vector, sinks: Vector, tile: int,
) -> None:  # fmt: skip
    """One key/value head. Its queries are numbered token by token, `sharing` to each, and taken a few at a time."""
    width, slots = (size + lanes - 1) // lanes * lanes, min(work.capacity, ring)
    kv_head, origin = _place(work, q.shape[1] // size // sharing)
    keys = integer_at(work.cache + 16 * layer) + kv_head * slots * size * item
    values = integer_at(work.cache + 16 * layer + 8) + kv_head * slots * width * item
    for first in range(work.first * sharing, work.stop * sharing, QUERIES):
        count = min(QUERIES, work.stop * sharing - first)
        # Together they see `length` positions from `oldest` on, which starts a panel.
        oldest = max(0, origin + first // sharing + 1 - window) // lanes * lanes
        length = origin + (first + count - 1) // sharing + 1 - oldest
        span = (length + lanes - 1) // lanes * lanes
        scores = floats_at(work.scratch, count, span)
        mixed = floats_at(work.scratch + 4 * count * span, count, width)
        queries = floats_at(work.scratch + 4 * count * (span + width), count, size)
        totals = floats_at(work.scratch + 4 * count * (span + width + size), 1, count)[0]
        scores.fill(0)
        mixed.fill(0)
        for n in range(count):
            token, head = (first + n) // sharing, work.piece * sharing + (first + n) % sharing
            query = q[token, head * size :]
            for d in range(size):
                queries[n, d] = query[d] * scale
        _score(scores, queries, keys, oldest, slots, lanes, item, tile)
        for n in range(count):
            token, head = (first + n) // sharing, work.piece * sharing + (first + n) % sharing
            stop = origin + token + 1 - oldest
            start = max(0, stop - window)
            _adjust(scores[n, start:stop], cap, slopes[head] if len(slopes) else np.float32(0))
            totals[n] = _softmax(scores[n], start, stop, sinks[head] if len(sinks) else np.float32(-np.inf))
        _weigh(mixed, scores, values, oldest, length, slots, lanes, item, tile)
        for n in range(count):
            token, head = (first + n) // sharing, work.piece * sharing + (first + n) % sharing
            result = out[token, head * size :]
            for d in range(size):
                result[d] = mixed[n, d] / totals[n]
