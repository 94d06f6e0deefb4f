"""The jit backend.

A graph is bound for one token, for a few and for many, and run as compiled programs.
"""

import os
import threading
from functools import cache, partial

import numpy as np

from ..graph import ops
from ..graph.batch import Batch
from ..graph.cache import Cache
from ..graph.structure import Graph
from ..quant import Array, Floats
from .binding import Binding, Sizes, has_kernels
from .compiler.isa import host
from .compiler.work import Place
from .kernels import attention, experts, matmul, panels
from .placement import patches
from .runtime.program import Program, aligned_zeros
from .runtime.threads import ThreadPool


def _places(batch: Batch) -> Array:
    places = []
    for held, positions, *_ in batch.spans:
        assert held is not None, "kernels keep every sequence in a cache"
        memory = held.addresses.ctypes.data, held.capacity, held.states.addresses.ctypes.data
        places.append(Place(positions.start, positions.start, positions.stop, *memory))
    rows = np.array(places, np.int64).repeat([len(span.places) for span in batch.spans], axis=0)
    rows[:, 0] = np.concatenate([span.places for span in batch.spans])
    return rows


class JitBackend:
    name = "jit"

    def __init__(self, graph: Graph, threads: int, batch: int) -> None:
        self._graph = graph
        self._batch = batch
        products = [node for node in graph.nodes if isinstance(node, ops.Product)]
        # NumPy multiplies by a type that has no kernels.
        self.most_sequences = matmul.FEW if all(map(has_kernels, products)) else 1
        # Beside int8 activations a float16 cache loses nothing. Float models keep all their
        # precision.
        quantised = any(node.weight.storage.quantised for node in products)
        self._cache_type = "f16" if quantised else "f32"
        self._head_size = max(
            (max(node.head_size, node.value_size) for node in graph.layers), default=0
        )
        stacks = [node.weight for node in products if isinstance(node, ops.ExpertMatMul)]
        self._expert_width = max((stack.width for stack in stacks), default=0)
        self._lanes = panels.panel_lanes(host())
        self._patches = cache(patches)  # so that bindings share the few copies
        self._bindings: dict[Sizes, Binding] = {}
        self._pool = ThreadPool(threads)
        # By process, since a fork may inherit a lock that is held.
        self._buffers_in_use: dict[int, threading.Lock] = {}

    def new_cache(self) -> Cache:
        def shapes(layer: ops.Caching, slots: int) -> list[tuple[int, ...]]:
            sizes = layer.head_size, layer.cached_value_size
            return panels.cache_shapes(layer.kv_heads, *sizes, self._lanes, slots)

        allocate = partial(
            aligned_zeros, dtype=np.float32 if self._cache_type == "f32" else np.float16
        )
        return Cache(self._graph, self._batch, shapes, allocate)

    def _rounded_up(self, tokens: int) -> int:
        return next(limit for limit in (1, matmul.FEW, self._batch) if tokens <= limit)

    def _binding(self, batch: Batch) -> Binding:
        rows = self._rounded_up(len(batch))
        outputs = self._rounded_up(batch.outputs)
        sizes = Sizes(rows, outputs, self._batch, several_sequences=len(batch.spans) > 1)
        if sizes not in self._bindings:
            self._bindings[sizes] = Binding(self._graph, sizes, self._cache_type, self._patches)
        return self._bindings[sizes]

    def _scratch_bytes(self, batch: Batch, rows: int) -> int:
        capacity = max(span.cache.capacity for span in batch.spans if span.cache)
        for_products = matmul.scratch_bytes(rows, self._lanes)
        for_experts = experts.scratch_bytes(rows, self._expert_width)
        for_attention = attention.scratch_bytes(self._head_size, self._lanes, capacity)
        return max(for_products + for_experts, for_attention)

    def run(self, batch: Batch) -> dict[str, Floats]:
        places = _places(batch)
        with self._buffers_in_use.setdefault(os.getpid(), threading.Lock()):
            binding = self._binding(batch)
            buffers = binding.buffers
            scratch = self._scratch_bytes(batch, binding.sizes.rows)
            for stage in binding.stages:
                if isinstance(stage, Program):
                    self._pool.run(stage, places, batch.outputs, scratch)
                else:
                    used = batch.outputs if stage in binding.outputs_only else len(batch)
                    inputs = [buffers[source][:used] for source in stage.inputs]
                    buffers[stage][:used] = stage.formula(batch, *inputs)
            outputs = self._graph.outputs.items()
            return {name: buffers[node][: batch.outputs].copy() for name, node in outputs}
