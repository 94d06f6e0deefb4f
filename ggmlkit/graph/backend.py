"""What a backend is, and the one that only interprets."""

from functools import partial
from typing import Protocol

import numpy as np

from ..quant import Floats
from .batch import Batch
from .cache import Cache, Shape
from .interpreter import interpret
from .ops import Caching
from .structure import Graph


class Backend(Protocol):
    name: str
    most_sequences: int  # that one batch can take, and give each the very values that it gets alone

    def new_cache(self) -> Cache: ...

    def run(self, batch: Batch) -> dict[str, Floats]:
        """Add the tokens to their caches, which have room, and return the graph's outputs."""


def _cache_shapes(layer: Caching, slots: int) -> list[Shape]:
    return [(layer.kv_heads, slots, size) for size in (layer.head_size, layer.cached_value_size)]


class NumPyBackend:
    name = "numpy"
    most_sequences = 1  # BLAS adds up a row in another order when there are several

    def __init__(self, graph: Graph, batch: int) -> None:
        self._graph = graph
        self._batch = batch

    def new_cache(self) -> Cache:
        return Cache(self._graph, self._batch, _cache_shapes, partial(np.zeros, dtype=np.float32))

    def run(self, batch: Batch) -> dict[str, Floats]:
        outputs = self._graph.outputs
        values = interpret(self._graph.nodes, batch, set(outputs.values()))
        return {name: values[node] for name, node in outputs.items()}
