"""The steps of a mixture of experts. A token's row has one slot for each expert that it chose."""

import numpy as np

from .compiler import ByteMatrix, IntegerMatrix, Matrix, Vector, Work, call, floats_at, inline
from .matmul import STAGING_BYTES, int8_bytes, panel_sums
from .steps import exp

ROWS = 512  # of one expert, that a task multiplies by the tokens which it has gathered


def scratch_bytes(tokens: int, width: int) -> int:
    """For the gathered tokens, and for where each came from."""
    return tokens * (max(4 * width, int8_bytes(width)) + 8)


def route(work: Work, out: Matrix, logits: Matrix, normalised: int, gains: Vector) -> None:
    used, count = out.shape[1] // 2, logits.shape[1]
    left = floats_at(work.scratch, 1, count)[0]
    for token in range(work.first, work.stop):
        scores, chosen, shares = logits[token], out[token], out[token, used:]
        for n in range(count):  # NaN counts as least, so the choice is sound whatever comes. It still reaches `total`
            left[n] = scores[n] if scores[n] > np.float32(-3e38) else np.float32(-3e38)
        for slot in range(used):
            best = 0
            for n in range(count):
                best = n if left[n] > left[best] else best
            chosen[slot], shares[slot], left[best] = best, scores[best], -np.inf
        largest, total, kept = shares[0], np.float32(0), np.float32(0)
        for n in range(count):
            total += exp(scores[n] - largest)
        for slot in range(used):
            shares[slot] = exp(shares[slot] - largest)
            kept += shares[slot]
        for slot in range(used):
            shares[slot] *= gains[int(chosen[slot])] / (kept if normalised and total == total else total)


def add_biases(work: Work, out: Matrix, x: Matrix, routes: Matrix, biases: Matrix) -> None:
    size = biases.shape[1]
    for token in range(work.first, work.stop):
        for slot in range(routes.shape[1] // 2):
            source, result, bias = x[token, slot * size :], out[token, slot * size :], biases[int(routes[token, slot])]
            for n in range(size):
                result[n] = source[n] + bias[n]


def combine(work: Work, out: Matrix, x: Matrix, routes: Matrix) -> None:
    used, size = routes.shape[1] // 2, out.shape[1]
    for token in range(work.first, work.stop):
        result = out[token]
        result.fill(0)
        for slot in range(used):
            source, share = x[token, slot * size :], routes[token, used + slot]
            for n in range(size):
                result[n] += share * source[n]


def multiply_chosen(
    work: Work, out: Matrix, routes: Matrix, planes: IntegerMatrix, x: ByteMatrix, slots: int, width: int,
    per_piece: int, dot: int,
) -> None:  # fmt: skip
    """A piece is some rows of one slot. Only the chosen experts are read."""
    rows = out.shape[1] // (routes.shape[1] // 2)
    slot, piece = divmod(work.piece, (rows + per_piece - 1) // per_piece)
    first = piece * per_piece
    for token in range(work.first, work.stop):
        matrix, source = planes[int(routes[token, slot])], x[token, slot % slots * (x.shape[1] // slots) :]
        result = out[token, slot * rows + first :]
        call(
            dot, result.ctypes.data, matrix.ctypes.data, first, min(per_piece, rows - first), source.ctypes.data, width
        )


@inline
def _gather(gathered: Matrix, places: Matrix, expert: int, routes: Matrix, x: ByteMatrix, slots: int) -> int:
    """The inputs of the tokens that chose an expert, and the token and slot of each. Returns how many there are."""
    count, words = 0, gathered.shape[1]
    for token in range(len(routes)):
        for slot in range(routes.shape[1] // 2):
            if routes[token, slot] == expert:
                source, row = floats_at(x[token].ctypes.data, slots, words)[slot % slots], gathered[count]
                for n in range(words):
                    row[n] = source[n]
                places[count, 0], places[count, 1] = token, slot
                count += 1
    return count


def multiply_gathered(
    work: Work, out: Matrix, routes: Matrix, planes: IntegerMatrix, x: ByteMatrix, slots: int, width: int,
    per_piece: int, stage: int, transpose: int, tile: int, row_bytes: int, depth: int, lanes: int,
) -> None:  # fmt: skip
    """A piece is some rows of one expert, which are unpacked once for all the tokens that chose it."""
    rows, stride = out.shape[1] // (routes.shape[1] // 2), x.shape[1] // slots
    expert, piece = divmod(work.piece, (rows + ROWS - 1) // ROWS)
    inputs = work.scratch + 2 * STAGING_BYTES + 4 * work.stop * per_piece
    places = floats_at(inputs + work.stop * stride, work.stop, 2)
    tokens = _gather(floats_at(inputs, work.stop, stride // 4), places, expert, routes[: work.stop], x, slots)
    for first in range(piece * ROWS, min(rows, (piece + 1) * ROWS) if tokens else 0, per_piece):
        count = min(per_piece, rows - first)
        sums = panel_sums(
            work.scratch, planes[expert].ctypes.data, first, count, per_piece, inputs, stride, tokens, width,
            stage, transpose, tile, row_bytes, depth, lanes,
        )  # fmt: skip
        for n in range(tokens):
            result = out[int(places[n, 0]), int(places[n, 1]) * rows + first :]
            for row in range(count):
                result[row] = sums[n, row]
