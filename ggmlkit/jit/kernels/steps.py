"""The steps that treat each token by itself."""

from ..compiler.arrays import Float, Lanes, Matrix, Vector, dot, summed
from ..compiler.control import loop
from ..compiler.vectors import F32, Value
from ..compiler.work import Work
from . import functions
from .functions import inverse_root, sigmoid, silu, soft_capped


def add_positions(work: Work, out: Matrix, x: Matrix, table: Matrix) -> None:
    for token, n in work.cells(out):
        out[token, n] = x[token, n] + table[work.position(token), n]


def add_bias(work: Work, out: Matrix, x: Matrix, bias: Vector) -> None:
    for token, n in work.cells(out):
        out[token, n] = x[token, n] + bias[n]


def multiply_by_gain(work: Work, out: Matrix, x: Matrix, gain: Vector) -> None:
    for token, n in work.cells(out):
        out[token, n] = x[token, n] * gain[n]


def columns(work: Work, out: Matrix, x: Matrix, start: Value, count: Value) -> None:
    runs = out.width // count
    for token in work.tokens():
        for run in loop(runs):
            source = x.row(token).part(run * (x.width // runs) + start, count)
            out.row(token).part(run * count, count).copy_from(work.isa, source)


def scale(work: Work, out: Matrix, x: Matrix, factor: Float) -> None:
    for token, n in work.cells(out):
        out[token, n] = x[token, n] * factor


def times(work: Work, out: Matrix, x: Matrix, y: Matrix) -> None:
    for token, n in work.cells(out):
        out[token, n] = x[token, n] * y[token, n]


def constant(work: Work, out: Matrix, _beside: Matrix, row: Vector) -> None:
    for token, n in work.cells(out):
        out[token, n] = row[n]


def _heat(work: Work, out: Vector, x: Vector, strength: Value, stretch: Value) -> None:
    factor = 1 + strength * stretch.apply("log")
    for n in work.across(out.length):
        out[n] = x[n] * factor


def temperature(
    work: Work, out: Matrix, x: Matrix, strength: Float, period: Value, lead: Value
) -> None:
    for token in work.tokens():
        periods = (work.position(token) + lead) // period
        _heat(work, out.row(token), x.row(token), strength, (1 + periods).to(F32))


def smooth_temperature(work: Work, out: Matrix, x: Matrix, strength: Float, floor: Float) -> None:
    for token in work.tokens():
        stretch = ((work.position(token) + 1).to(F32) / floor).at_least(1)
        _heat(work, out.row(token), x.row(token), strength, stretch)


def clamp(work: Work, out: Matrix, x: Matrix, low: Float, high: Float) -> None:
    for token, n in work.cells(out):
        out[token, n] = x[token, n].at_most(high).at_least(low)


def layer_norm(work: Work, out: Matrix, x: Matrix, gain: Vector, bias: Vector, eps: Float) -> None:
    size = gain.length
    for token in work.tokens():
        source = x.row(token)
        result = out.row(token)
        mean = summed(work.isa, size, source.__getitem__) / size.to(F32)
        for n in work.across(size):
            result[n] = source[n] - mean
        factor = inverse_root(dot(work.isa, result, result) / size.to(F32) + eps)
        for n in work.across(size):
            result[n] = result[n] * factor * gain[n] + bias[n]


def rms_norm(work: Work, out: Matrix, x: Matrix, gains: Matrix, eps: Float) -> None:
    size = gains.width
    for token in work.tokens():
        for run in loop(x.width // size):
            source = x.row(token).part(run * size, size)
            result = out.row(token).part(run * size, size)
            gain = gains.row(run % gains.rows)
            factor = inverse_root(dot(work.isa, source, source) / size.to(F32) + eps)
            for n in work.across(size):
                result[n] = source[n] * factor * gain[n]


def clip_length(work: Work, out: Matrix, x: Matrix, size: Value, limit: Float) -> None:
    for token in work.tokens():
        for start in loop(x.width, size):
            source = x.row(token).part(start, size)
            factor = (limit / (dot(work.isa, source, source).apply("sqrt") + 1e-6)).at_most(1)
            for n in work.across(size):
                out[token, n + start] = source[n] * factor


def _turn_halves(
    result: Vector, head: Vector, n: Lanes, pairs: Value, cos: Value, sin: Value
) -> None:
    a = head[n]
    b = head[n + pairs]
    result[n] = a * cos - b * sin
    result[n + pairs] = a * sin + b * cos


def _turn_neighbours(
    result: Vector, head: Vector, n: Lanes, _pairs: Value, cos: Value, sin: Value
) -> None:
    both = Lanes(2 * n.start, 2 * n.count)
    lanes = range(2 * n.count)
    a = head[both].pick(lanes[::2])
    b = head[both].pick(lanes[1::2])
    alternately = [lane // 2 + lane % 2 * n.count for lane in lanes]
    result[both] = (a * cos - b * sin).pick(alternately, a * sin + b * cos)


def rope(
    work: Work, out: Matrix, x: Matrix, angles: Matrix, head_size: Value, halves: bool
) -> None:
    pairs = angles.width // 2
    turn = _turn_halves if halves else _turn_neighbours
    for token in work.tokens():
        for start in loop(x.width, head_size):
            head = x.row(token).part(start, head_size)
            result = out.row(token).part(start, head_size)
            for n in work.across(pairs):
                turn(result, head, n, pairs, angles[token, n], angles[token, n + pairs])
            for n in work.across(head_size - angles.width):
                result[n + angles.width] = head[n + angles.width]


def mix(work: Work, out: Matrix, x: Matrix, y: Matrix, x_share: Float, y_share: Float) -> None:
    for token, n in work.cells(out):
        out[token, n] = x_share * x[token, n] + y_share * y[token, n]


def swiglu(work: Work, out: Matrix, gate: Matrix, up: Matrix) -> None:
    for token, n in work.cells(out):
        out[token, n] = silu(gate[token, n]) * up[token, n]


def clamped_swiglu(
    work: Work, out: Matrix, gate: Matrix, up: Matrix, slope: Float, limit: Float
) -> None:
    for token, n in work.cells(out):
        opening = gate[token, n].at_most(limit)
        value = up[token, n].at_most(limit).at_least(0 - limit)
        out[token, n] = opening * sigmoid(slope * opening) * (value + 1)


def sigmoid_gate(work: Work, out: Matrix, x: Matrix, gate: Matrix, shared: bool) -> None:
    for token, n in work.cells(out):
        out[token, n] = x[token, n] * sigmoid(gate[token, 0 if shared else n])


def geglu(work: Work, out: Matrix, gate: Matrix, up: Matrix, exact: bool) -> None:
    for token, n in work.cells(out):
        out[token, n] = functions.gelu(gate[token, n], exact=exact) * up[token, n]


def gelu(work: Work, out: Matrix, x: Matrix, exact: bool) -> None:
    for token, n in work.cells(out):
        out[token, n] = functions.gelu(x[token, n], exact=exact)


def relu_squared(work: Work, out: Matrix, x: Matrix) -> None:
    for token, n in work.cells(out):
        positive = x[token, n].at_least(0)
        out[token, n] = positive * positive


def gated_add(
    work: Work, out: Matrix, x: Matrix, y: Matrix, control: Matrix, gates: Matrix, gain: Float
) -> None:
    size = out.width // gates.rows
    for token in work.tokens():
        for head in loop(gates.rows):
            share = gain * sigmoid(dot(work.isa, gates.row(head), control.row(token)))
            for n in work.across(size):
                column = n + head * size
                out[token, column] = x[token, column] + share * y[token, column]


def soft_cap(work: Work, out: Matrix, x: Matrix, cap: Float) -> None:
    for token, n in work.cells(out):
        out[token, n] = soft_capped(x[token, n], cap)


def outputs(work: Work, out: Matrix, x: Matrix) -> None:
    for token, n in work.cells(out):
        out[token, n] = x[work.skipped + token, n]
