"""The jit backend: a graph bound once to buffers and kernels, then run as one compiled program."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from ..kernels import attention, matmul, products, steps
from ..kernels.compiler import Work, kernel
from ..kernels.isa import host
from ..kernels.program import Crew, Program, aligned_zeros
from ..kernels.unpacking import Weights
from ..quant import Array, Floats
from . import ops, reference
from .backend import Batch, Cache
from .placement import patches

FEW = 4  # tokens, up to which unpacking weights into panels does not pay
TOKENS_PER_TASK = 8
NO_WINDOW = 1 << 40

# Each op's step, and the fields of the node that follow the buffers among its arguments.
_STEPS: dict[type[ops.Node], tuple[Callable[..., None], tuple[str, ...]]] = {
    ops.Norm: (steps.norm, ("gain", "eps")),
    ops.Rope: (steps.rope, ("halves",)),
    ops.Mix: (steps.mix, ("x_share", "y_share")),
    ops.SwiGlu: (steps.swiglu, ()),
    ops.ReluSquared: (steps.relu_squared, ()),
    ops.GatedAdd: (steps.gated_add, ("gates", "gain")),
    ops.SoftCap: (steps.soft_cap, ("cap",)),
    ops.Outputs: (steps.outputs, ()),
}


def _panel_lanes() -> int:
    return products.tile_shape(host(), int8=False)[0] * host().lanes


def _has_kernels(node: ops.Node) -> bool:
    return isinstance(node, ops.MatMul) and Weights(node.weight.storage).has_kernels


class _Binding:
    """A graph as stages for batches of up to `rows` tokens. A node without a kernel is a stage that NumPy runs."""

    def __init__(self, graph: ops.Graph, rows: int, cache_type: str) -> None:
        self.graph, self.rows, self.cache_type = graph, rows, cache_type
        self.stages: list[Program | ops.Node] = []
        self.buffers: dict[ops.Node, Array] = {}
        self.outputs_only: set[ops.Node] = set()
        self._free: dict[object, list[Array]] = defaultdict(list)
        ordered = sorted(graph.nodes, key=lambda node: bool(node.inputs))  # inputs first, to leave one program
        for _, nodes in groupby(ordered, lambda node: node.inputs if _has_kernels(node) else node):
            self._bind(*nodes)

    def _buffer(self, width: int, dtype: Any = np.float32) -> Array:
        free = self._free[width, np.dtype(dtype)]
        return free.pop() if free else aligned_zeros((self.rows, width), dtype)

    def _bind(self, node: ops.Node, *siblings: ops.Node) -> None:
        """Siblings are products of one input, such as Q, K and V."""
        nodes, inputs = (node, *siblings), [self.buffers[source] for source in node.inputs]
        if isinstance(node, ops.Outputs) or self.outputs_only.intersection(node.inputs):
            self.outputs_only.update(nodes)
        self.buffers |= {each: self._buffer(each.width) for each in nodes}
        if _has_kernels(node):
            self._products([each for each in nodes if isinstance(each, ops.MatMul)], *inputs)
        elif isinstance(node, ops.Attention):
            self._attention(node, self.buffers[node], *inputs)
        elif type(node) in _STEPS:
            function, fields = _STEPS[type(node)]
            self._add(node, function, self.buffers[node], *inputs, *(getattr(node, field) for field in fields))
        else:
            self.stages.append(node)
        # Outputs reads other tokens' rows, which a later step of the same phase must not overwrite.
        for source in dict.fromkeys(() if isinstance(node, ops.Outputs) else node.inputs):
            if self.graph.last_readers[source] in nodes:
                self._release(self.buffers[source])

    def _release(self, buffer: Array) -> None:
        self._free[buffer.shape[1], buffer.dtype].append(buffer)

    @property
    def _program(self) -> Program:
        if not isinstance(last := self.stages[-1], Program):
            self.stages.append(last := Program())
        return last

    def _add(self, node: ops.Node, function: Callable[..., None], *arguments: Any, **split: Any) -> None:
        split = split or {"tokens_per_task": TOKENS_PER_TASK}
        self._program.add(function, *arguments, **split, outputs_only=node in self.outputs_only)

    def _products(self, nodes: list[ops.MatMul], x: Array) -> None:
        """Patches that start at one column run side by side. Those of later columns add to their sums."""
        placed = sorted(((patch, node) for node in nodes for patch in patches(node.weight)), key=lambda p: p[0].column)
        ways = [matmul.Arithmetic.of(patch.weights, patch.width, many=self.rows > FEW) for patch, _ in placed]
        forms = [(patch.column, patch.width, way.int8_form) for (patch, _), way in zip(placed, ways)]
        int8 = {form: self._int8(nodes[0], x, form[0], form[1], *form[2]) for form in dict.fromkeys(forms) if form[2]}
        for n, ((patch, node), way, form) in enumerate(zip(placed, ways, forms)):
            operand, rows = int8.get(form, x[:, patch.column :]), len(patch.planes[0])
            table = np.array([(plane.ctypes.data, plane.strides[0]) for plane in patch.planes], np.int64)
            self._add(
                node, way.step, self.buffers[node], patch.row, patch.places, patch.column > 0, table, rows,
                way.rows_per_piece, operand.ctypes.data, operand.strides[0], patch.width, *way.kernels,
                pieces=-(-rows // way.rows_per_piece), beside=n > 0 and forms[n - 1][0] == patch.column,
            )  # fmt: skip
            self._program.keep(patch.planes, operand)
        for buffer in int8.values():
            self._release(buffer)

    def _int8(self, node: ops.Node, x: Array, column: int, width: int, group: int, order: str) -> Array:
        out = self._buffer(width + 8 * width // group + -(8 * width // group) % 64, np.uint8)
        self._add(node, matmul.quantise, out, x, column, width, kernel(products.quantise, group, order).address)
        return out

    def _attention(self, node: ops.Attention, out: Array, q: Array, k: Array, v: Array) -> None:
        cache = (self.graph.layers[node], node.head_size, _panel_lanes(), 4 if self.cache_type == "f32" else 2)
        tile, sharing = kernel(products.tile_float, self.cache_type).address, node.q.width // node.k.width
        self._add(node, attention.remember, k, v, *cache, tokens_per_task=_panel_lanes())
        self._add(
            node, attention.attend, out, q, *cache, sharing, node.window or NO_WINDOW, tile,
            pieces=node.kv_heads, tokens_per_task=attention.QUERIES,
        )  # fmt: skip


class JitBackend:
    name = "jit"

    def __init__(self, graph: ops.Graph, threads: int, batch: int) -> None:
        self._graph, self._batch = graph, batch
        # Beside int8 activations a float16 cache loses nothing. Float models keep all their precision.
        quantised = any(isinstance(node, ops.MatMul) and node.weight.storage.quantised for node in graph.nodes)
        self._cache_type = "f16" if quantised else "f32"
        self._head_size = max(node.head_size for node in graph.layers)
        self._lanes = _panel_lanes()
        self._bindings: dict[int, _Binding] = {}
        self._crew = Crew(threads)
        self._buffers_in_use: dict[int, threading.Lock] = {}  # by process, since a fork may inherit a held one

    def new_cache(self) -> Cache:
        def shapes(capacity: int) -> list[tuple[int, ...]]:
            layers = (
                attention.cache_shapes(n.kv_heads, n.head_size, self._lanes, capacity) for n in self._graph.layers
            )
            return [shape for layer in layers for shape in layer]

        return Cache(shapes, partial(aligned_zeros, dtype=np.float32 if self._cache_type == "f32" else np.float16))

    def run(self, batch: Batch) -> Floats:
        count, cache = len(batch.tokens), batch.cache
        rows = FEW if count <= FEW else self._batch
        work = Work(0, 0, 0, batch.position, count, batch.outputs, 0, cache.addresses.ctypes.data, cache.capacity)
        scratch = max(
            2 * matmul.STAGING_BYTES + 4 * rows * self._lanes,
            attention.scratch_bytes(self._head_size, self._lanes, cache.capacity),
        )
        with self._buffers_in_use.setdefault(os.getpid(), threading.Lock()):
            if rows not in self._bindings:
                self._bindings[rows] = _Binding(self._graph, rows, self._cache_type)
            binding = self._bindings[rows]
            for stage in binding.stages:
                if isinstance(stage, Program):
                    self._crew.run(stage, work, scratch)
                else:
                    used = batch.outputs if stage in binding.outputs_only else count
                    inputs = [binding.buffers[source][:used] for source in stage.inputs]
                    binding.buffers[stage][:used] = reference.OPS[type(stage)](stage, batch, *inputs)
            return binding.buffers[self._graph.logits][: batch.outputs].copy()
