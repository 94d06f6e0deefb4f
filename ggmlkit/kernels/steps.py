"""The steps that treat each token by itself."""

import numba
import numpy as np

from ..quant import Floats
from .compiler import Matrix, Vector, Work, inline, primitive
from .vectors import F32, I32, Value

_EXP_SERIES = (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)


@primitive(numba.float32)
def exp(x: Value) -> Value:
    """e^x as 2^n e^r, in arithmetic that LLVM can vectorise, which a call to the C library is not."""
    bounded = (x < -87).select(x.like(-87), (x > 88).select(x.like(88), x))
    shifted = bounded * 1.442695041 + 12582912.0  # 1.5 * 2^23: adding it leaves n in the low bits
    n = (shifted.view(I32) - 0x4B400000).to(F32)
    r = n.apply("fmuladd", 2.12194440e-4, n.apply("fmuladd", -0.693359375, bounded))  # ln 2 in two parts
    series = r.like(_EXP_SERIES[0])
    for coefficient in _EXP_SERIES[1:]:
        series = series.apply("fmuladd", r, coefficient)
    return (x < -87).select(x.like(0), series * ((shifted.view(I32) + 127) << 23).view(F32))


@inline
def _sigmoid(x: np.float32) -> np.float32:
    result: np.float32 = np.float32(1) / (np.float32(1) + exp(-x))
    return result


@inline
def _dot(a: Floats, b: Floats) -> np.float32:
    total = np.float32(0)
    for n in range(len(a)):
        total += a[n] * b[n]
    return total


def norm(work: Work, out: Matrix, x: Matrix, gain: Vector, eps: float) -> None:
    size = len(gain)
    for token in range(work.first, work.stop):
        for start in range(0, x.shape[1], size):
            source, result = x[token, start : start + size], out[token, start:]
            scale = np.float32(1 / np.sqrt(_dot(source, source) / size + eps))
            for n in range(size):
                result[n] = source[n] * scale * gain[n]


def rope(work: Work, out: Matrix, x: Matrix, angles: Matrix, halves: int) -> None:
    pairs = angles.shape[1] // 2
    for token in range(work.first, work.stop):
        cos, sin = angles[token], angles[token, pairs:]
        for start in range(0, x.shape[1], 2 * pairs):
            head, result = x[token, start:], out[token, start:]
            if halves:
                for n in range(pairs):
                    a, b = head[n], head[pairs + n]
                    result[n], result[pairs + n] = a * cos[n] - b * sin[n], a * sin[n] + b * cos[n]
            else:
                for n in range(pairs):
                    a, b = head[2 * n], head[2 * n + 1]
                    result[2 * n], result[2 * n + 1] = a * cos[n] - b * sin[n], a * sin[n] + b * cos[n]


def mix(work: Work, out: Matrix, x: Matrix, y: Matrix, x_share: float, y_share: float) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = x_share * x[token, n] + y_share * y[token, n]


def swiglu(work: Work, out: Matrix, gate: Matrix, up: Matrix) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = gate[token, n] * _sigmoid(gate[token, n]) * up[token, n]


def relu_squared(work: Work, out: Matrix, x: Matrix) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = np.float32(0) if x[token, n] < 0 else x[token, n] * x[token, n]


def gated_add(work: Work, out: Matrix, x: Matrix, y: Matrix, control: Matrix, gates: Matrix, gain: float) -> None:
    size = out.shape[1] // len(gates)
    for token in range(work.first, work.stop):
        for head in range(len(gates)):
            share = gain * _sigmoid(_dot(gates[head], control[token]))
            for n in range(head * size, (head + 1) * size):
                out[token, n] = x[token, n] + share * y[token, n]


def soft_cap(work: Work, out: Matrix, x: Matrix, cap: float) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):  # tanh(z) = 2 sigmoid(2z) - 1
            out[token, n] = (cap + cap) * _sigmoid(x[token, n] * np.float32(2 / cap)) - cap


def outputs(work: Work, out: Matrix, x: Matrix) -> None:
    for token in range(work.first, work.stop):
        source = x[work.tokens - work.outputs + token]
        for n in range(len(source)):
            out[token, n] = source[n]
