"""The jit backend: a graph bound once to buffers and kernels, then run as one compiled program."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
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
BYTES_PER_TASK = 1 << 14  # of weights, for few tokens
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


class _Binding:
    """A graph as stages for batches of up to `rows` tokens. A node without a kernel is a stage that NumPy runs."""

    def __init__(self, graph: ops.Graph, rows: int, cache_type: str) -> None:
        self.graph, self.rows, self.cache_type = graph, rows, cache_type
        self.stages: list[Program | ops.Node] = []
        self.buffers: dict[ops.Node, Array] = {}
        self.outputs_only: set[ops.Node] = set()
        self._free: dict[object, list[Array]] = defaultdict(list)
        self._quantised: dict[ops.Node, dict[object, Array]] = defaultdict(dict)
        for node in sorted(graph.nodes, key=lambda node: bool(node.inputs)):  # inputs first, to leave one program
            self._bind(node)

    def _buffer(self, width: int, dtype: Any = np.float32) -> Array:
        free = self._free[width, np.dtype(dtype)]
        return free.pop() if free else aligned_zeros((self.rows, width), dtype)

    def _bind(self, node: ops.Node) -> None:
        if isinstance(node, ops.Outputs) or self.outputs_only.intersection(node.inputs):
            self.outputs_only.add(node)
        out = self.buffers[node] = self._buffer(node.width)
        inputs = [self.buffers[source] for source in node.inputs]
        if isinstance(node, ops.MatMul) and Weights(node.weight.storage).has_kernels:
            self._matmul(node, out, *inputs)
        elif isinstance(node, ops.Attention):
            self._attention(node, out, *inputs)
        elif type(node) in _STEPS:
            function, fields = _STEPS[type(node)]
            self._add(node, function, out, *inputs, *(getattr(node, field) for field in fields))
        else:
            self.stages.append(node)
        for source in dict.fromkeys(node.inputs):
            if self.graph.last_readers[source] is node:
                for buffer in (self.buffers[source], *self._quantised.pop(source, {}).values()):
                    self._free[buffer.shape[1], buffer.dtype].append(buffer)

    @property
    def _program(self) -> Program:
        if not isinstance(last := self.stages[-1], Program):
            self.stages.append(last := Program())
        return last

    def _add(self, node: ops.Node, function: Callable[..., None], *arguments: Any, **split: int) -> None:
        split = split or {"tokens_per_task": TOKENS_PER_TASK}
        self._program.add(function, *arguments, **split, outputs_only=node in self.outputs_only)

    def _matmul(self, node: ops.MatMul, out: Array, x: Array) -> None:
        rectangles, places = patches(node.weight)
        for weights, planes, row, column, width in rectangles:
            arithmetic = matmul.Arithmetic.of(weights, width)
            operand = self._int8(node, x, column, width, arithmetic.int8.group) if arithmetic.int8 else x[:, column:]
            table, rows = (
                np.array([(plane.ctypes.data, plane.strides[0]) for plane in planes], np.int64),
                len(planes[0]),
            )
            if self.rows > FEW:
                function, per_piece, kernels = (matmul.multiply_many, arithmetic.panel_rows, arithmetic.for_many())
            else:
                per_piece = 16 * max(1, BYTES_PER_TASK // weights.storage.bytes_for(16 * width))
                function, kernels = matmul.multiply_few, arithmetic.for_few()  # type: ignore[assignment]
            self._add(
                node, function, out, row, places, column > 0, table, rows, per_piece,
                operand.ctypes.data, operand.strides[0], width, *kernels, pieces=-(-rows // per_piece),
            )  # fmt: skip
            self._program.keep(planes, operand)

    def _int8(self, node: ops.MatMul, x: Array, column: int, width: int, group: int) -> Array:
        """Products of one input, such as Q, K and V, share its int8 form."""
        made = self._quantised[node.x]
        if (key := (column, width, group)) not in made:
            made[key] = self._buffer(width + 8 * width // group, np.uint8)
            self._add(node, matmul.quantise, made[key], x, column, width, kernel(products.quantise, group).address)
        return made[key]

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
        self._buffers_in_use = threading.Lock()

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
        with self._buffers_in_use:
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
