"""The steps that carry a state from token to token.

A piece has its own part of the state, and takes every token.
"""

from ..compiler.arrays import Matrix, Vector, dot
from ..compiler.control import loop
from ..compiler.vectors import F32, I64, Value, Variable, zeros
from ..compiler.work import Work
from .functions import exp, inverse_root, sigmoid, silu, softplus

COLUMNS = 512  # of a convolution, in each piece


def _state(
    work: Work, number: Value, token: Value, part: Value | int, rows: Value, columns: Value
) -> Matrix:
    """One of the equal parts of the state of a token's sequence."""
    start = (work.place(token).states + 8 * number).load(I64)
    return Matrix(start + 4 * part * rows * columns, rows, columns)


def convolve(work: Work, out: Matrix, x: Matrix, taps: Matrix, number: Value) -> None:
    """The state is a ring of the last tokens' rows."""
    first = work.piece * COLUMNS
    for token in work.tokens():
        ring = _state(work, number, token, 0, taps.rows, taps.width)
        newest = work.position(token) % taps.rows
        for n in work.across((taps.width - first).at_most(COLUMNS)):
            column = n + first
            total = Variable(zeros(first, F32, n.count))
            ring[newest, column] = x[token, column]
            for tap in loop(taps.rows):
                slot = newest + 1 + tap
                slot = (slot < taps.rows).select(slot, slot - taps.rows)
                total.add_product(taps[tap, column], ring[slot, column])
            out[token, column] = silu(total.value)


def delta_rule(
    work: Work, out: Matrix, qkv: Matrix, alpha: Matrix, beta: Matrix, rates: Vector,
    key_heads: Value, key_size: Value, number: Value,
) -> None:  # fmt: skip
    """One value head.

    The old state answers both k and q in one pass; q's answer then gets the correction too.
    """
    isa = work.isa
    head = work.piece
    size = out.width // rates.length
    start = head % key_heads * key_size
    key_width = key_heads * key_size
    for token in work.tokens():
        state = _state(work, number, token, head, key_size, size)
        inputs = qkv.row(token)
        q = inputs.part(start, key_size)
        k = inputs.part(key_width + start, key_size)
        v = inputs.part(2 * key_width + head * size, size)
        result = out.row(token).part(head * size, size)
        q_scale = inverse_root((dot(isa, q, q) + 1e-6) * key_size.to(F32))
        k_scale = inverse_root(dot(isa, k, k) + 1e-6)
        overlap = dot(isa, q, k)
        kept = exp(rates[head] * softplus(alpha[token, head]))
        strength = sigmoid(beta[token, head])
        for n in work.across(size, vectors=4):
            of_key, of_query = (Variable(zeros(size, F32, n.count)) for _ in range(2))
            for row in loop(key_size):
                of_key.add_product(state[row, n], k[row])
                of_query.add_product(state[row, n], q[row])
            correction = (v[n] - kept * k_scale * of_key.value) * (strength * k_scale)
            result[n] = (kept * of_query.value + overlap * correction) * q_scale
            for row in loop(key_size):
                state[row, n] = correction.apply("fmuladd", k[row], kept * state[row, n])
