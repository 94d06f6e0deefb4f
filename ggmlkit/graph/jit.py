"""The jit backend. A graph is bound once for a few tokens and once for many, and run as compiled programs."""

import os
import threading
from functools import cache, partial

import numpy as np

from ..kernels import attention, experts, matmul
from ..kernels.compiler import Work
from ..kernels.program import Program, ThreadPool, aligned_zeros
from ..quant import Floats
from . import ops, reference
from .backend import Batch
from .binding import FEW, Binding, Sizes, panel_lanes
from .cache import Cache, States
from .placement import patches
from .structure import Graph


class JitBackend:
    name = "jit"

    def __init__(self, graph: Graph, threads: int, batch: int) -> None:
        self._graph, self._batch = graph, batch
        # Beside int8 activations a float16 cache loses nothing. Float models keep all their precision.
        quantised = any(isinstance(node, ops.Product) and node.weight.storage.quantised for node in graph.nodes)
        self._cache_type = "f16" if quantised else "f32"
        self._head_size = max((node.head_size for node in graph.layers), default=0)
        self._expert_width = max((n.weight.width for n in graph.nodes if isinstance(n, ops.ExpertMatMul)), default=0)
        self._lanes = panel_lanes()
        self._patches = cache(patches)  # so that bindings share the few copies
        self._bindings: dict[Sizes, Binding] = {}
        self._pool = ThreadPool(threads)
        self._buffers_in_use: dict[int, threading.Lock] = {}  # by process, since a fork may inherit a held one

    def new_cache(self, sequences: int = 1) -> Cache:
        def shapes(layer: ops.Attention, slots: int) -> list[tuple[int, ...]]:
            return attention.cache_shapes(sequences * layer.kv_heads, layer.head_size, self._lanes, slots)

        allocate = partial(aligned_zeros, dtype=np.float32 if self._cache_type == "f32" else np.float16)
        return Cache(self._graph.cache_writers, self._batch, shapes, allocate, States(self._graph.states, sequences))

    def run(self, batch: Batch) -> Floats:
        count, capacity = len(batch.tokens), batch.cache.capacity
        rows, outputs = (FEW if number <= FEW else self._batch for number in (count, batch.outputs))
        sizes = Sizes(rows, outputs, self._batch, batch.abreast)
        arrays, states = batch.cache.addresses.ctypes.data, batch.cache.states.addresses.ctypes.data
        work = Work(0, 0, 0, batch.position, count, batch.outputs, 0, arrays, capacity, int(not batch.abreast), states)
        scratch = max(
            matmul.scratch_bytes(rows, self._lanes) + experts.scratch_bytes(rows, self._expert_width),
            attention.scratch_bytes(self._head_size, self._lanes, capacity),
        )
        with self._buffers_in_use.setdefault(os.getpid(), threading.Lock()):
            if sizes not in self._bindings:
                self._bindings[sizes] = Binding(self._graph, sizes, self._cache_type, self._patches)
            binding = self._bindings[sizes]
            for stage in binding.stages:
                if isinstance(stage, Program):
                    self._pool.run(stage, work, scratch)
                else:
                    used = batch.outputs if stage in binding.outputs_only else count
                    inputs = [binding.buffers[source][:used] for source in stage.inputs]
                    binding.buffers[stage][:used] = reference.OPS[type(stage)](stage, batch, *inputs)
            return binding.buffers[self._graph.logits][: batch.outputs].copy()
