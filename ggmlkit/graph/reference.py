"""The numpy backend: float32 throughout. It defines the right answer."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..quant import BF16, Array, Floats
from ..registry import Tensor
from ..registry.stacks import matrix_of
from . import ops
from .backend import Batch, Stretch
from .cache import Cache, RecurrentStates
from .structure import Graph


def embed(node: ops.Embed, batch: Batch) -> Array:
    if not node.previous:
        return node.table.take(batch.tokens).astype(np.float32, copy=False)
    rows = node.table.take([max(0, token) for token in batch.previous]).astype(np.float32)
    rows[np.less(batch.previous, 0)] = 0
    return rows


def _positions(batch: Batch) -> Array:
    return np.array([[position] for stretch in batch.stretches for position in stretch.positions], np.float32)


def _by_stretch(batch: Batch, arrays: Sequence[Array]) -> Iterator[tuple[Stretch, tuple[Array, ...]]]:
    return zip(batch.stretches, zip(*(np.split(array, len(batch.stretches)) for array in arrays)))


def temperature(node: ops.Temperature, batch: Batch, x: Array) -> Array:
    result: Array = x * (1 + node.strength * np.log1p(_positions(batch) // node.period))
    return result


def angles(node: ops.Angles, batch: Batch) -> Array:
    frequencies = [node.long_frequencies if node.is_long(each.length) else node.frequencies for each in batch.stretches]
    turned = _positions(batch) * np.array(frequencies, np.float32)
    table = np.concatenate([np.cos(turned), np.sin(turned)], axis=1) * node.amplitude
    return BF16.decode(BF16.encode(table)) if node.bf16 else table


def _product(x: Array, weight: Tensor) -> Array:
    """A tile of rows is decoded, used and dropped, so the matrix is never whole in memory."""
    out = np.empty((len(x), weight.shape[0]), np.float32)
    for start, stop in weight.tiles() if len(x) else ():
        out[:, start:stop] = x @ weight.rows(start, stop).T
    return out


def route(node: ops.Route, batch: Batch, logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : node.used]
    kept = np.take_along_axis(odds, chosen, axis=1)
    shares = kept / (kept if node.normalised else odds).sum(axis=1, keepdims=True) * node.gains[chosen]
    return np.concatenate([chosen, shares], axis=1, dtype=np.float32)


def by_expert(route: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each expert that was chosen, the tokens that chose it, and the slots in which they did."""
    chosen = route[:, : route.shape[1] // 2].astype(int)
    for expert in np.unique(chosen).tolist():
        tokens, slots = np.nonzero(chosen == expert)
        yield expert, tokens, slots


def expert_inputs(node: ops.ExpertMatMul, x: Array, tokens: Array, slots: Array) -> Array:
    rows: Array = x.reshape(len(x), node.slots_in, node.weight.width)[tokens, slots % node.slots_in]
    return rows


def expert_matmul(
    node: ops.ExpertMatMul, batch: Batch | None, x: Array, route: Array, out: Array | None = None
) -> Array:
    out = np.empty((len(x), node.width), np.float32) if out is None else out
    results = out.reshape(len(x), node.used, node.weight.shape[1])
    for expert, tokens, slots in by_expert(route):
        results[tokens, slots] = _product(expert_inputs(node, x, tokens, slots), matrix_of(node.weight, expert))
    return out


def expert_bias(node: ops.ExpertBias, batch: Batch, x: Array, route: Array) -> Array:
    total: Array = x + node.biases[route[:, : route.shape[1] // 2].astype(int)].reshape(x.shape)
    return total


def combine(node: ops.Combine, batch: Batch, x: Array, route: Array) -> Array:
    shares = route[:, route.shape[1] // 2 :]
    total: Array = np.einsum("ts,tsw->tw", shares, x.reshape(*shares.shape, node.width))
    return total


def convolution(node: ops.Convolution, state: Array, x: Array) -> Array:
    """Its state is the last tokens' rows."""
    rows = np.concatenate([state[1:], x])
    state[:] = rows[-len(state) :]
    sums: Array = np.sum([tap * rows[n : n + len(x)] for n, tap in enumerate(node.taps)], axis=0)
    return _silu(sums)


def delta_rule(node: ops.DeltaRule, state: Array, qkv: Array, alpha: Array, beta: Array) -> Array:
    count, heads, key_width = len(qkv), len(state), node.key_heads * node.key_size

    def unit_rows(x: Array) -> Array:
        x = x.reshape(count, node.key_heads, 1, -1)[:, np.arange(heads) % node.key_heads]
        unit: Array = x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + 1e-6)
        return unit

    q, k = unit_rows(qkv[:, :key_width]) * node.key_size**-0.5, unit_rows(qkv[:, key_width : 2 * key_width])
    v = qkv[:, 2 * key_width :].reshape(count, heads, 1, -1)
    kept, strength = np.exp(node.rates * np.logaddexp(0, alpha))[..., None, None], _sigmoid(beta)[..., None, None]
    out = np.empty_like(v)
    for t in range(count):
        state *= kept[t]
        state += k[t].swapaxes(1, 2) * ((v[t] - k[t] @ state) * strength[t])
        out[t] = q[t] @ state
    return out.reshape(count, -1)


RECURRENCES: dict[type[ops.Node], Callable[..., Array]] = {ops.Convolution: convolution, ops.DeltaRule: delta_rule}


def recurrence(node: ops.Recurrent, batch: Batch, *inputs: Array, number: int) -> Array:
    function, parts = RECURRENCES[type(node)], _by_stretch(batch, inputs)
    return np.concatenate([function(node, stretch.cache.states.arrays[number], *rows) for stretch, rows in parts])


def rms_norm(node: ops.RmsNorm, batch: Batch, x: Array) -> Array:
    runs = x.reshape(-1, len(node.gain))
    scaled: Array = runs / np.sqrt(np.mean(runs * runs, axis=1, keepdims=True) + node.eps) * node.gain
    return scaled.reshape(x.shape)


def layer_norm(node: ops.LayerNorm, batch: Batch, x: Array) -> Array:
    centred = x - x.mean(axis=1, keepdims=True)
    deviation = np.sqrt(np.mean(centred * centred, axis=1, keepdims=True) + node.eps)
    normed: Array = centred / deviation * node.gain + node.bias
    return normed


def rope(node: ops.Rope, batch: Batch, x: Array, table: Array) -> Array:
    cos, sin = np.split(table[:, None, :], 2, axis=2)
    pairs = cos.shape[2]
    neighbours, halves = (np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2]), (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    first, second = halves if node.halves else neighbours
    heads = x.reshape(len(x), -1, node.head_size).copy()
    a, b = heads[..., first], heads[..., second]
    heads[..., first], heads[..., second] = a * cos - b * sin, a * sin + b * cos
    return heads.reshape(x.shape)


def attention(node: ops.Attention, batch: Batch, q: Array, k: Array, v: Array, *, layer: int) -> Array:
    results = []
    for stretch, rows in _by_stretch(batch, (q, k, v)):
        results.append(attend(node, stretch.positions.start, *rows, *stretch.cache.arrays[2 * layer : 2 * layer + 2]))
    return np.concatenate(results)


def attend(node: ops.Attention, position: int, q: Array, k: Array, v: Array, keys: Array, values: Array) -> Array:
    """For tokens of one sequence. Its cached keys and values are [kv head, slot, size]."""
    count, size, stop = len(q), node.head_size, position + len(q)
    window, slots = node.window or stop, keys.shape[1]
    new, seen = np.arange(position, stop), np.arange(max(0, position + 1 - window), stop)
    for cached, rows in ((keys, k), (values, v)):
        cached[:, new % slots] = rows.reshape(count, -1, size).swapaxes(0, 1)
    distance = (new[:, None] - seen).astype(np.float32)
    mask = np.where((distance >= 0) & (distance < window), np.float32(0), np.float32(-np.inf))
    queries = q.reshape(count, node.kv_heads, -1, size).transpose(1, 2, 0, 3)  # [kv head, query head, token, size]
    out = np.empty_like(queries)
    for head in range(node.kv_heads):
        scores = queries[head] * node.scale @ keys[head, seen % slots].T
        if node.cap:
            scores = node.cap * np.tanh(scores / node.cap)
        if node.slopes is not None:
            scores -= node.slopes.reshape(node.kv_heads, -1, 1, 1)[head] * distance
        scores += mask
        largest = scores.max(axis=-1, keepdims=True)
        odds = np.exp(np.subtract(scores, largest, out=scores), out=scores)
        total = odds.sum(axis=-1, keepdims=True)
        if node.sinks is not None:
            total += np.exp(node.sinks.reshape(node.kv_heads, -1, 1, 1)[head] - largest)
        out[head] = odds @ values[head, seen % slots] / total
    return out.transpose(2, 0, 1, 3).reshape(q.shape)


def gated_add(node: ops.GatedAdd, batch: Batch, x: Array, y: Array, control: Array) -> Array:
    shares = node.gain * _sigmoid(control[:, : node.gates.shape[1]] @ node.gates.T)
    total: Array = x + shares.repeat(node.width // len(node.gates), axis=1) * y
    return total


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _silu(x: Array) -> Array:
    result: Array = x * _sigmoid(x)
    return result


def clamped_swiglu(node: ops.ClampedSwiGlu, batch: Batch, gate: Array, up: Array) -> Array:
    gate = np.minimum(gate, node.limit)
    result: Array = gate * _sigmoid(node.slope * gate) * (up.clip(-node.limit, node.limit) + 1)
    return result


def columns(node: ops.Slice, batch: Batch, x: Array) -> Array:
    runs = x.reshape(len(x), node.runs, node.x.width // node.runs)
    return runs[..., node.start : node.start + node.count].reshape(len(x), node.width)


def _erf(x: Array) -> Array:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7. NumPy has none."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = ((((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t
    result: Array = np.copysign(1 - series * np.exp(-x * x), x)
    return result


def _gelu(x: Array, exact: bool) -> Array:
    curve = _erf(x / math.sqrt(2)) if exact else np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    result: Array = 0.5 * x * (1 + curve)
    return result


OPS: dict[type[ops.Node], Callable[..., Any]] = {
    ops.Embed: embed,
    ops.Angles: angles,
    ops.Temperature: temperature,
    ops.Route: route,
    ops.ExpertMatMul: expert_matmul,
    ops.ExpertBias: expert_bias,
    ops.Combine: combine,
    ops.Convolution: recurrence,
    ops.DeltaRule: recurrence,
    ops.ClampedSwiGlu: clamped_swiglu,
    ops.Slice: columns,
    ops.RmsNorm: rms_norm,
    ops.LayerNorm: layer_norm,
    ops.Rope: rope,
    ops.Attention: attention,
    ops.GatedAdd: gated_add,
    ops.AddPositions: lambda node, batch, x: x + node.table[_positions(batch)[:, 0].astype(int)],
    ops.Bias: lambda node, batch, x: x + node.bias,
    ops.Gain: lambda node, batch, x: x * node.gain,
    ops.MatMul: lambda node, batch, x: _product(x, node.weight),
    ops.Gate: lambda node, batch, x, gate: x * _sigmoid(gate),
    ops.Scale: lambda node, batch, x: x * node.factor,
    ops.Clamp: lambda node, batch, x: x.clip(-node.limit, node.limit),
    ops.Gelu: lambda node, batch, x: _gelu(x, node.exact),
    ops.GeGlu: lambda node, batch, gate, up: _gelu(gate, node.exact) * up,
    ops.Mix: lambda node, batch, x, y: node.x_share * x + node.y_share * y,
    ops.SwiGlu: lambda node, batch, gate, up: _silu(gate) * up,
    ops.ReluSquared: lambda node, batch, x: np.maximum(x, 0) ** 2,
    ops.SoftCap: lambda node, batch, x: node.cap * np.tanh(x[:, : node.count] / node.cap),
    ops.Concatenation: lambda node, batch, *parts: np.concatenate(parts, axis=1),
    ops.Outputs: lambda node, batch, x: x[len(x) - batch.outputs :],
}


class NumPyBackend:
    name = "numpy"
    most_sequences = 1  # BLAS adds up a row in another order when there are several

    def __init__(self, graph: Graph, batch: int) -> None:
        self._graph, self._batch = graph, batch
        self._functions = {node: OPS[type(node)] for node in graph.nodes}
        self._functions |= {node: partial(attention, layer=layer) for node, layer in graph.layers.items()}
        self._functions |= {node: partial(recurrence, number=number) for node, number in graph.states.items()}

    def new_cache(self) -> Cache:
        def shapes(layer: ops.Attention, slots: int) -> list[tuple[int, ...]]:
            return [(layer.kv_heads, slots, layer.head_size)] * 2

        states = RecurrentStates(self._graph.states)
        return Cache(self._graph.cache_writers, self._batch, shapes, partial(np.zeros, dtype=np.float32), states)

    def run(self, batch: Batch) -> Floats:
        values: dict[ops.Node, Array] = {}
        with np.errstate(all="ignore"):  # exp may overflow harmlessly; what matters shows in the logits
            for node, function in self._functions.items():
                values[node] = function(node, batch, *(values[source] for source in node.inputs))
                for source in node.inputs:
                    if self._graph.last_readers[source] is node:
                        values.pop(source, None)
        return values[self._graph.logits]
