"""The steps that treat each token by itself."""

import numba
import numpy as np

from ..quant import Floats
from .compiler import Matrix, Vector, Work, inline, primitive
from .vectors import F32, I32, Value

_EXP_SERIES = (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0)
_TAIL_SERIES = tuple(map(np.float32, (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)))
_GELU_LINEAR = np.float32(2 * np.sqrt(2 / np.pi))
_GELU_CUBIC = np.float32(0.044715 * _GELU_LINEAR)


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
def sigmoid(x: np.float32) -> np.float32:
    result: np.float32 = np.float32(1) / (np.float32(1) + exp(-x))
    return result


@inline
def dot(a: Floats, b: Floats) -> np.float32:
    total = np.float32(0)
    for n in range(len(a)):
        total += a[n] * b[n]
    return total


@inline
def soft_capped(x: np.float32, cap: float) -> np.float32:
    """cap * tanh(x / cap), since tanh(z) = 2 sigmoid(2z) - 1."""
    return np.float32((cap + cap) * sigmoid(x * np.float32(2 / cap)) - cap)


@inline
def _gelu_tanh(x: np.float32) -> np.float32:
    return x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


@inline
def _gelu_exact(x: np.float32) -> np.float32:
    """The normal distribution's tail by Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8."""
    t = np.float32(1) / (np.float32(1) + np.float32(0.2316419) * abs(x))
    series = np.float32(0)
    for coefficient in _TAIL_SERIES:
        series = (series + coefficient) * t
    tail = series * np.float32(0.3989422804) * exp(np.float32(-0.5) * x * x)
    result: np.float32 = x * (tail if x < 0 else np.float32(1) - tail)
    return result


def add_positions(work: Work, out: Matrix, x: Matrix, table: Matrix) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = x[token, n] + table[work.position + token * work.stride, n]


def add_bias(work: Work, out: Matrix, x: Matrix, bias: Vector) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = x[token, n] + bias[n]


def multiply_by_gain(work: Work, out: Matrix, x: Matrix, gain: Vector) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = x[token, n] * gain[n]


def columns(work: Work, out: Matrix, x: Matrix, start: int, count: int) -> None:
    runs = out.shape[1] // count
    for token in range(work.first, work.stop):
        for run in range(runs):
            source, result = x[token, run * (x.shape[1] // runs) + start :], out[token, run * count :]
            for n in range(count):
                result[n] = source[n]


def scale(work: Work, out: Matrix, x: Matrix, factor: float) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = x[token, n] * factor


def temperature(work: Work, out: Matrix, x: Matrix, strength: float, period: int) -> None:
    for token in range(work.first, work.stop):
        factor = np.float32(1 + strength * np.log1p((work.position + token * work.stride) // period))
        for n in range(out.shape[1]):
            out[token, n] = x[token, n] * factor


def clamp(work: Work, out: Matrix, x: Matrix, limit: float) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            value = x[token, n]
            out[token, n] = limit if value > limit else -limit if value < -limit else value


def layer_norm(work: Work, out: Matrix, x: Matrix, gain: Vector, bias: Vector, eps: float) -> None:
    size = len(gain)
    for token in range(work.first, work.stop):
        source, result, total = x[token], out[token], np.float32(0)
        for n in range(size):
            total += source[n]
        mean = np.float32(total / size)
        for n in range(size):
            result[n] = source[n] - mean
        factor = np.float32(1 / np.sqrt(dot(result, result) / size + eps))
        for n in range(size):
            result[n] = result[n] * factor * gain[n] + bias[n]


def rms_norm(work: Work, out: Matrix, x: Matrix, gain: Vector, eps: float) -> None:
    size = len(gain)
    for token in range(work.first, work.stop):
        for start in range(0, x.shape[1], size):
            source, result = x[token, start : start + size], out[token, start:]
            factor = np.float32(1 / np.sqrt(dot(source, source) / size + eps))
            for n in range(size):
                result[n] = source[n] * factor * gain[n]


def rope(work: Work, out: Matrix, x: Matrix, angles: Matrix, head_size: int, halves: int) -> None:
    pairs = angles.shape[1] // 2
    for token in range(work.first, work.stop):
        cos, sin = angles[token], angles[token, pairs:]
        for start in range(0, x.shape[1], head_size):
            head, result = x[token, start:], out[token, start:]
            for n in range(2 * pairs, head_size):
                result[n] = head[n]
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
            out[token, n] = gate[token, n] * sigmoid(gate[token, n]) * up[token, n]


def clamped_swiglu(work: Work, out: Matrix, gate: Matrix, up: Matrix, slope: float, limit: float) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            g, u = gate[token, n], up[token, n]
            g, u = limit if g > limit else g, limit if u > limit else -limit if u < -limit else u
            out[token, n] = g * sigmoid(np.float32(slope * g)) * (u + np.float32(1))


def sigmoid_gate(work: Work, out: Matrix, x: Matrix, gate: Matrix) -> None:
    for token in range(work.first, work.stop):
        if gate.shape[1] == 1:
            share = sigmoid(gate[token, 0])
            for n in range(out.shape[1]):
                out[token, n] = x[token, n] * share
        else:
            for n in range(out.shape[1]):
                out[token, n] = x[token, n] * sigmoid(gate[token, n])


def geglu(work: Work, out: Matrix, gate: Matrix, up: Matrix, exact: int) -> None:
    for token in range(work.first, work.stop):
        if exact:
            for n in range(out.shape[1]):
                out[token, n] = _gelu_exact(gate[token, n]) * up[token, n]
        else:
            for n in range(out.shape[1]):
                out[token, n] = _gelu_tanh(gate[token, n]) * up[token, n]


def gelu(work: Work, out: Matrix, x: Matrix, exact: int) -> None:
    for token in range(work.first, work.stop):
        if exact:
            for n in range(out.shape[1]):
                out[token, n] = _gelu_exact(x[token, n])
        else:
            for n in range(out.shape[1]):
                out[token, n] = _gelu_tanh(x[token, n])


def relu_squared(work: Work, out: Matrix, x: Matrix) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = np.float32(0) if x[token, n] < 0 else x[token, n] * x[token, n]


def gated_add(work: Work, out: Matrix, x: Matrix, y: Matrix, control: Matrix, gates: Matrix, gain: float) -> None:
    size = out.shape[1] // len(gates)
    for token in range(work.first, work.stop):
        for head in range(len(gates)):
            share = gain * sigmoid(dot(gates[head], control[token]))
            for n in range(head * size, (head + 1) * size):
                out[token, n] = x[token, n] + share * y[token, n]


def soft_cap(work: Work, out: Matrix, x: Matrix, cap: float) -> None:
    for token in range(work.first, work.stop):
        for n in range(out.shape[1]):
            out[token, n] = soft_capped(x[token, n], cap)


def outputs(work: Work, out: Matrix, x: Matrix) -> None:
    for token in range(work.first, work.stop):
        source = x[work.tokens - work.outputs + token]
        for n in range(len(source)):
            out[token, n] = source[n]
