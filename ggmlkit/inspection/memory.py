"""What llama.cpp holds for one sequence of a model: the weights, and its caches in their default
types.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.sources import Computed
from ..errors import UnsupportedError, UsageError
from ..formats.gguf import own_keys
from ..formats.reading.cursor import MAX_LAYERS
from ..formats.reading.documents import Document
from ..graph.ops import Caching, ChooseBlocks, Convolution, Node, Product, Recurrent
from ..quant import F32
from ..translation import build_graph, embedder_of, family_of, runs
from ..translation.mmproj import is_mmproj

PADDING = 256  # of a cache's positions
BATCH = 512  # llama.cpp's default, which a window's cache holds beside the window
F16_BYTES = 2
F32_BYTES = 4
ASSUMPTION = (
    "the memory estimate assumes that every layer attends to the whole context, so it may be too "
    "high."
)
_OTHER_CACHES = ("ssm.", "wkv.", "shortconv.", "attention.kv_lora_rank")


def _padded(positions: int) -> int:
    return positions + -positions % PADDING


def _without_values(tensor: Tensor) -> Tensor:
    def ones(start: int, stop: int) -> Any:
        return F32.encode(np.ones((stop - start, tensor.width), np.float32))

    return replace(tensor, storage=F32, source=Computed(tensor.source.count, ones))


def _state_size(node: Recurrent) -> int:
    """Of a convolution, llama.cpp keeps only the earlier tokens."""
    return math.prod(node.state_shape) - (node.width if isinstance(node, Convolution) else 0)


def _means_before(node: Node) -> list[Node]:
    """In place of a running mean of an indexer's keys, llama.cpp keeps them all."""
    if isinstance(node, Convolution):
        return [node]
    sources = [] if isinstance(node, Product) else node.inputs
    return [mean for source in sources for mean in _means_before(source)]


def _values_for_each_position(layer: Caching) -> int:
    if isinstance(layer, ChooseBlocks):
        return 2 * layer.head_size  # the token's key, and its block's
    return layer.k.width + layer.kv_heads * layer.cached_value_size


def _from_graph(ours: Checkpoint, context: int) -> int:
    """The graph is built without reading a weight, since they may be far away."""
    graph = build_graph(
        replace(ours, tensors={name: _without_values(each) for name, each in ours.tensors.items()})
    )
    applies_windows = getattr(family_of(ours), "window_period", 0) > 0
    pooling = [node for node in graph.layers if isinstance(node, ChooseBlocks)]
    only_ours = {node for each in pooling for node in _means_before(each)}
    total = F32_BYTES * sum(_state_size(node) for node in graph.states if node not in only_ours)
    embedder = embedder_of(ours)
    caching = graph.cache_writers
    if embedder:  # llama.cpp has a cache only for a causal one, and then for every layer
        caching = [] if embedder.looks_ahead else list(graph.layers)
    for layer in caching:
        if layer.window and applies_windows:
            positions = min(context, layer.window + BATCH)
        else:
            positions = context
        total += F16_BYTES * _values_for_each_position(layer) * _padded(positions)
    return total


def _from_keys(keys: Document, context: int) -> int:
    def by_layer(key: str) -> list[int]:
        counts = keys.items(key, int)
        if len(counts) != 1:
            return counts
        return counts * min(MAX_LAYERS, keys.need("block_count", int))

    usual_size = keys.need("embedding_length", int) // max([1, *by_layer("attention.head_count")])
    sizes = keys.get("attention.key_length", usual_size) + keys.get(
        "attention.value_length", usual_size
    )
    heads = by_layer("attention.head_count_kv") or by_layer("attention.head_count")
    return F16_BYTES * sizes * sum(heads) * _padded(context)


def memory_needed(
    ours: Checkpoint, context: int | None, tower_bytes: int
) -> tuple[dict[str, int], list[str]]:
    """The estimate, and what it assumes. Without a `context` it is the model's own."""
    if context is not None and context < 1:
        raise UsageError(f"a context cannot have {context} tokens. Give 1 or more.")
    weights = sum(tensor.file_bytes or tensor.nbytes for tensor in ours.tensors.values())
    if is_mmproj(ours):
        return {"weights": weights, "kv_cache": 0, "context": 0}, []
    if runs(ours):
        context = context or ours.config["context_length"]
        weights += tower_bytes
        return {"weights": weights, "kv_cache": _from_graph(ours, context), "context": context}, []
    keys = Document(
        own_keys(ours.metadata, ours.architecture) if ours.format == "gguf" else {}, ours.name
    )
    if "attention.head_count" not in keys or any(
        key.startswith(_OTHER_CACHES) for key in keys.values
    ):
        raise UnsupportedError(
            f"ggmlkit does not know what cache {ours.name} needs. "
            f"Its weights take {weights:,} bytes. Leave out --memory."
        )
    context = context or keys.need("context_length", int)
    return {"weights": weights, "kv_cache": _from_keys(keys, context), "context": context}, [
        ASSUMPTION
    ]
