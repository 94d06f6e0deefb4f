"""The jit backend. A graph is bound for one token, for a few and for many, and run as compiled programs."""

import os
import threading
from functools import cache, partial

import numpy as np

from ..kernels import attention, experts, matmul
from ..kernels.isa import host
from ..kernels.program import Program, aligned_zeros
from ..kernels.threads import ThreadPool
from ..kernels.work import Place
from ..quant import Array, Floats
from . import ops, reference
from .backend import Batch
from .binding import Binding, Sizes, has_kernels
from .cache import Cache, RecurrentStates
from .placement import patches
from .structure import Graph


def _places(batch: Batch) -> Array:
    places: list[Place] = []
    for held, positions, _ in batch.stretches:
        memory = held.addresses.ctypes.data, held.capacity, held.states.addresses.ctypes.data
        places += [Place(position, positions.start, positions.stop, *memory) for position in positions]
    return np.array(places, np.int64)


class JitBackend:
    name = "jit"

    def __init__(self, graph: Graph, threads: int, batch: int) -> None:
        self._graph, self._batch = graph, batch
        products = [node for node in graph.nodes if isinstance(node, ops.Product)]
        self.most_sequences = matmul.FEW if all(map(has_kernels, products)) else 1  # NumPy multiplies the others
        # Beside int8 activations a float16 cache loses nothing. Float models keep all their precision.
        quantised = any(node.weight.storage.quantised for node in products)
        self._cache_type = "f16" if quantised else "f32"
        self._head_size = max((node.head_size for node in graph.layers), default=0)
        self._expert_width = max((n.weight.width for n in graph.nodes if isinstance(n, ops.ExpertMatMul)), default=0)
        self._lanes = attention.panel_lanes(host())
        self._patches = cache(patches)  # so that bindings share the few copies
        self._bindings: dict[Sizes, Binding] = {}
        self._pool = ThreadPool(threads)
        self._buffers_in_use: dict[int, threading.Lock] = {}  # by process, since a fork may inherit a held one

    def new_cache(self) -> Cache:
        def shapes(layer: ops.Attention, slots: int) -> list[tuple[int, ...]]:
            return attention.cache_shapes(layer.kv_heads, layer.head_size, self._lanes, slots)

        allocate = partial(aligned_zeros, dtype=np.float32 if self._cache_type == "f32" else np.float16)
        return Cache(self._graph.cache_writers, self._batch, shapes, allocate, RecurrentStates(self._graph.states))

    def _sizes(self, batch: Batch) -> Sizes:
        limits = (1, matmul.FEW, self._batch)
        rows, outputs = (next(n for n in limits if count <= n) for count in (len(batch.tokens), batch.outputs))
        return Sizes(rows, outputs, self._batch, len(batch.stretches) > 1)

    def run(self, batch: Batch) -> Floats:
        sizes, places = self._sizes(batch), _places(batch)
        capacity = max(stretch.cache.capacity for stretch in batch.stretches)
        scratch = max(
            matmul.scratch_bytes(sizes.rows, self._lanes) + experts.scratch_bytes(sizes.rows, self._expert_width),
            attention.scratch_bytes(self._head_size, self._lanes, capacity),
        )
        with self._buffers_in_use.setdefault(os.getpid(), threading.Lock()):
            if sizes not in self._bindings:
                self._bindings[sizes] = Binding(self._graph, sizes, self._cache_type, self._patches)
            binding = self._bindings[sizes]
            for stage in binding.stages:
                if isinstance(stage, Program):
                    self._pool.run(stage, places, batch.outputs, scratch)
                else:
                    used = batch.outputs if stage in binding.outputs_only else len(places)
                    inputs = [binding.buffers[source][:used] for source in stage.inputs]
                    binding.buffers[stage][:used] = reference.OPS[type(stage)](stage, batch, *inputs)
            return binding.buffers[self._graph.logits][: batch.outputs].copy()
