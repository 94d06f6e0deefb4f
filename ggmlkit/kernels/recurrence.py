"""The steps that carry a state from token to token. A piece has its own part of the state, and takes every token."""

import numpy as np

from ..quant import Floats
from .compiler import Matrix, Vector, Work, floats_at, inline, integer_at
from .steps import dot, exp, sigmoid

COLUMNS = 512  # of a convolution, in each piece


@inline
def _state(work: Work, number: int, token: int, part: int, parts: int, rows: int, columns: int) -> Floats:
    """One of the equal parts of the state of a token's sequence."""
    sequence = 0 if work.stride else token
    start = integer_at(work.states + 8 * number) + 4 * (sequence * parts + part) * rows * columns
    state: Floats = floats_at(start, rows, columns)
    return state


def convolve(work: Work, out: Matrix, x: Matrix, taps: Matrix, number: int) -> None:
    """The state is a ring of the last tokens' rows."""
    (length, width), first = taps.shape, work.piece * COLUMNS
    count = min(COLUMNS, width - first)
    for token in range(work.first, work.stop):
        ring, position = _state(work, number, token, 0, 1, length, width), work.position + token * work.stride
        source, newest, result = x[token, first:], ring[position % length, first:], out[token, first:]
        for n in range(count):
            newest[n], result[n] = source[n], 0
        for tap in range(length):
            row, weights = ring[(position + 1 + tap) % length, first:], taps[tap, first:]
            for n in range(count):
                result[n] += weights[n] * row[n]
        for n in range(count):
            result[n] *= sigmoid(result[n])


@inline
def _softplus(x: np.float32) -> np.float32:
    return np.float32(x if x > 20 else np.log1p(exp(x)))


@inline
def _inverse_length(x: Floats) -> np.float32:
    return np.float32(1 / np.sqrt(dot(x, x) + 1e-6))


def delta_rule(
    work: Work, out: Matrix, qkv: Matrix, alpha: Matrix, beta: Matrix, rates: Vector, key_heads: int, key_size: int,
    number: int,
) -> None:  # fmt: skip
    """One value head. The old state answers both k and q in one pass; q's answer then gets the correction too."""
    head, size = work.piece, out.shape[1] // len(rates)
    start, key_width = head % key_heads * key_size, key_heads * key_size
    correction = floats_at(work.scratch, 1, size)[0]
    for token in range(work.first, work.stop):
        state, result = _state(work, number, token, head, len(rates), key_size, size), out[token, head * size :]
        q, k = qkv[token, start:][:key_size], qkv[token, key_width + start :][:key_size]
        v = qkv[token, 2 * key_width + head * size :]
        q_scale, k_scale = _inverse_length(q) * np.float32(key_size**-0.5), _inverse_length(k)
        kept, strength = exp(rates[head] * _softplus(alpha[token, head])), sigmoid(beta[token, head])
        for n in range(size):
            correction[n] = result[n] = 0
        for row in range(key_size):
            old, key, query = state[row], k[row], q[row]
            for n in range(size):
                correction[n] += key * old[n]
                result[n] += query * old[n]
        overlap = dot(q, k)
        for n in range(size):
            correction[n] = (v[n] - kept * k_scale * correction[n]) * strength * k_scale
            result[n] = (kept * result[n] + overlap * correction[n]) * q_scale
        for row in range(key_size):
            new, key = state[row], k[row]
            for n in range(size):
                new[n] = kept * new[n] + key * correction[n]
