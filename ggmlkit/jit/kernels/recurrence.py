"""The steps that carry a state from token to token.

A piece has its own part of the state, and takes every token.
"""

from ..compiler.arrays import Float, Matrix, Vector, dot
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


def convolve(
    work: Work, out: Matrix, x: Matrix, own_taps: Matrix, taps: Matrix, bias: Vector,
    activated: bool, dilation: Value, has_own_taps: bool, columns: Value, number: Value,
) -> None:  # fmt: skip
    """The state is a ring of the last tokens' rows. With taps of its own, a piece is a head."""
    first = work.piece * columns
    length = (taps.rows - 1) * dilation + 1
    for token in work.tokens():
        ring = _state(work, number, token, 0, length, taps.width)
        newest = work.position(token) % length
        for n in work.across((taps.width - first).at_most(columns), vectors=4):
            column = n + first
            total = Variable(bias[column])
            ring[newest, column] = x[token, column]
            for tap in loop(taps.rows):
                slot = newest + 1 + tap * dilation
                slot = (slot < length).select(slot, slot - length)
                weight = taps[tap, column]
                if has_own_taps:
                    weight += own_taps[token, (work.piece + 1) * taps.rows - 1 - tap]
                total.add_product(weight, ring[slot, column])
            out[token, column] = silu(total.value) if activated else total.value


def delta_rule(
    work: Work, out: Matrix, qkv: Matrix, alpha: Matrix, beta: Matrix, rates: Vector,
    key_heads: Value, key_size: Value, grouped: bool, number: Value,
) -> None:  # fmt: skip
    """One value head.

    The old state answers both k and q in one pass; q's answer then gets the correction too.
    """
    isa = work.isa
    head = work.piece
    size = out.width // rates.length
    key_head = head // (rates.length // key_heads) if grouped else head % key_heads
    start = key_head * key_size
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


def scan(
    work: Work, out: Matrix, xbc: Matrix, steps: Matrix, rates: Vector, skips: Vector,
    groups: Value, state_size: Value, least_step: Float, greatest_step: Float, number: Value,
) -> None:  # fmt: skip
    """One head. Each row of its state is read once for a token, and answers as it is stored."""
    head = work.piece
    size = out.width // rates.length
    group = head // (rates.length // groups)
    for token in work.tokens():
        state = _state(work, number, token, head, state_size, size)
        x = xbc.row(token).part(head * size, size)
        b = xbc.row(token).part(out.width + group * state_size, state_size)
        c = b.part(groups * state_size, state_size)
        dt = softplus(steps[token, head]).at_least(least_step).at_most(greatest_step)
        kept = exp(rates[head] * dt)
        for n in work.across(size, vectors=4):
            added = x[n] * dt
            result = Variable(x[n] * skips[head])
            for row in loop(state_size):
                new = added.apply("fmuladd", b[row], kept * state[row, n])
                state[row, n] = new
                result.add_product(new, c[row])
            out[token, n + head * size] = result.value
