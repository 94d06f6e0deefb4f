"""The numpy backend: float32 throughout. It defines the right answer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..quant import BF16, Array, Floats
from . import ops
from .backend import Batch, Cache


def embed(node: ops.Embed, batch: Batch) -> Array:
    if not node.previous:
        return node.table.take(batch.tokens).astype(np.float32, copy=False)
    rows = node.table.take([batch.previous or 0, *batch.tokens[:-1]]).astype(np.float32)
    rows[0] *= batch.previous is not None
    return rows


def angles(node: ops.Angles, batch: Batch) -> Array:
    positions = np.arange(batch.position, batch.position + len(batch.tokens), dtype=np.float32)
    turned = positions[:, None] * node.frequencies.astype(np.float32)
    table = np.concatenate([np.cos(turned), np.sin(turned)], axis=1)
    return BF16.decode(BF16.encode(table)) if node.bf16 else table


def matmul(node: ops.MatMul, batch: Batch, x: Array) -> Array:
    """A tile of rows is decoded, used and dropped, so the matrix is never whole in memory."""
    out = np.empty((len(x), node.width), np.float32)
    for start, stop in node.weight.tiles() if len(x) else ():
        out[:, start:stop] = x @ node.weight.rows(start, stop).T
    return out


def norm(node: ops.Norm, batch: Batch, x: Array) -> Array:
    runs = x.reshape(-1, len(node.gain))
    scaled: Array = runs / np.sqrt(np.mean(runs * runs, axis=1, keepdims=True) + node.eps) * node.gain
    return scaled.reshape(x.shape)


def rope(node: ops.Rope, batch: Batch, x: Array, table: Array) -> Array:
    cos, sin = np.split(table[:, None, :], 2, axis=2)
    axis = 2 if node.halves else 3
    pairs = x.reshape(len(x), -1, *((2, cos.shape[2]) if node.halves else (cos.shape[2], 2)))
    a, b = np.moveaxis(pairs, axis, 0)
    return np.stack([a * cos - b * sin, a * sin + b * cos], axis).reshape(x.shape)


def attention(node: ops.Attention, batch: Batch, q: Array, k: Array, v: Array, *, layer: int) -> Array:
    count, size, stop = len(q), node.head_size, batch.position + len(q)
    keys, values = batch.cache.arrays[2 * layer : 2 * layer + 2]
    for cached, new in ((keys, k), (values, v)):
        cached[:, batch.position : stop] = new.reshape(count, -1, size).swapaxes(0, 1)
    window = node.window or stop
    oldest = max(0, batch.position + 1 - window)
    age = np.arange(batch.position, stop)[:, None] - np.arange(oldest, stop)
    mask = np.where((age >= 0) & (age < window), np.float32(0), np.float32(-np.inf))
    queries = q.reshape(count, node.kv_heads, -1, size).transpose(1, 2, 0, 3)  # [kv head, query head, token, size]
    out = np.empty_like(queries)
    for head in range(node.kv_heads):
        scores = queries[head] @ keys[head, oldest:stop].T * size**-0.5 + mask
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        out[head] = odds @ values[head, oldest:stop] / odds.sum(axis=-1, keepdims=True)
    return out.transpose(2, 0, 1, 3).reshape(q.shape)


def gated_add(node: ops.GatedAdd, batch: Batch, x: Array, y: Array, control: Array) -> Array:
    shares = node.gain * _sigmoid(control[:, : node.gates.shape[1]] @ node.gates.T)
    total: Array = x + shares.repeat(node.width // len(node.gates), axis=1) * y
    return total


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


OPS: dict[type[ops.Node], Callable[..., Any]] = {
    ops.Embed: embed,
    ops.Angles: angles,
    ops.MatMul: matmul,
    ops.Norm: norm,
    ops.Rope: rope,
    ops.Attention: attention,
    ops.GatedAdd: gated_add,
    ops.Mix: lambda node, batch, x, y: node.x_share * x + node.y_share * y,
    ops.SwiGlu: lambda node, batch, gate, up: gate * _sigmoid(gate) * up,
    ops.ReluSquared: lambda node, batch, x: np.maximum(x, 0) ** 2,
    ops.SoftCap: lambda node, batch, x: node.cap * np.tanh(x[:, : node.count] / node.cap),
    ops.Outputs: lambda node, batch, x: x[len(x) - batch.outputs :],
}


class NumPyBackend:
    name = "numpy"

    def __init__(self, graph: ops.Graph) -> None:
        self._graph = graph
        self._functions = {node: OPS[type(node)] for node in graph.nodes}
        self._functions |= {node: partial(attention, layer=layer) for node, layer in graph.layers.items()}

    def new_cache(self) -> Cache:
        def shapes(capacity: int) -> list[tuple[int, ...]]:
            return [(node.kv_heads, capacity, node.head_size) for node in self._graph.layers for _ in "kv"]

        return Cache(shapes, partial(np.zeros, dtype=np.float32))

    def run(self, batch: Batch) -> Floats:
        values: dict[ops.Node, Array] = {}
        with np.errstate(all="ignore"):  # exp may overflow harmlessly; what matters shows in the logits
            for node, function in self._functions.items():
                values[node] = function(node, batch, *(values[source] for source in node.inputs))
                for source in node.inputs:
                    if self._graph.last_readers[source] is node:
                        values.pop(source, None)
        return values[self._graph.logits]
