"""The jit backend. A graph is bound once for a few tokens and once for many, and run as compiled programs."""

import os
import threading
from functools import partial

import numpy as np

from ..kernels import attention, matmul
from ..kernels.compiler import Work
from ..kernels.program import Program, ThreadPool, aligned_zeros
from ..quant import Floats
from . import ops, reference
from .backend import Batch, Cache
from .binding import FEW, Binding, panel_lanes


class JitBackend:
    name = "jit"

    def __init__(self, graph: ops.Graph, threads: int, batch: int) -> None:
        self._graph, self._batch = graph, batch
        # Beside int8 activations a float16 cache loses nothing. Float models keep all their precision.
        quantised = any(isinstance(node, ops.MatMul) and node.weight.storage.quantised for node in graph.nodes)
        self._cache_type = "f16" if quantised else "f32"
        self._head_size = max(node.head_size for node in graph.layers)
        self._lanes = panel_lanes()
        self._bindings: dict[int, Binding] = {}
        self._pool = ThreadPool(threads)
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
                self._bindings[rows] = Binding(self._graph, rows, self._cache_type)
            binding = self._bindings[rows]
            for stage in binding.stages:
                if isinstance(stage, Program):
                    self._pool.run(stage, work, scratch)
                else:
                    used = batch.outputs if stage in binding.outputs_only else count
                    inputs = [binding.buffers[source][:used] for source in stage.inputs]
                    binding.buffers[stage][:used] = reference.OPS[type(stage)](stage, batch, *inputs)
            return binding.buffers[self._graph.logits][: batch.outputs].copy()
