"""Evening out a product's input channels. A column that matters is made larger, so that rounding harms it less,
and whatever makes that channel is made smaller by as much. The model computes the same, in the same format.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..graph import Graph
from ..graph.ops import Attention, Bias, GeGlu, LayerNorm, MatMul, Node, RmsNorm, Slice, SwiGlu
from ..quant import Array
from ..registry import Tensor
from .stages import Readers, Stage

LIMIT = 8.0  # on a scale, either way


class Fold(NamedTuple):
    """Where the inverse of the scales goes."""

    makers: list[tuple[str, int]]  # tensors whose rows, or values, make the channels; and the first of those
    channels: Array  # for each column, which of those rows makes it

    def scales(self, importance: Array, energy: Array) -> Array:
        """The loss goes as sum(importance / s^2) * sum(energy * s^2), which is least at this root."""
        importance, energy = (np.bincount(self.channels, each) for each in (importance, energy))
        logs = np.log(importance / np.maximum(energy, 1e-3 * energy.mean() + 1e-30)) / 4
        scales: Array = np.exp(logs - np.median(logs)).clip(1 / LIMIT, LIMIT).astype(np.float32)
        return scales


class Folds:
    def __init__(self, graph: Graph, names: Mapping[Tensor, str], readers: Readers) -> None:
        self._names, self._readers = names, readers
        self._vectors = {id(values): name for name, values in graph.vectors.items()}

    def of(self, stage: Stage) -> Fold | None:
        source, channels = stage.input, np.arange(stage.input.width)
        if len(self._readers[source]) > len(stage.products):
            return None
        makers = None
        if isinstance(source, RmsNorm | LayerNorm) and len(source.gain) == source.width:
            has_bias = isinstance(source, LayerNorm) and source.bias.any()
            makers = self._named(source.gain, *([vars(source)["bias"]] if has_bias else []))
        elif isinstance(source, SwiGlu | GeGlu):
            makers = self._linear(source.up)
        elif isinstance(source, Attention):  # query heads that share values share their scales
            heads = np.arange(source.v.width).reshape(source.kv_heads, 1, -1)
            makers, channels = self._linear(source.v), heads.repeat(source.width // source.v.width, axis=1).ravel()
        return Fold(makers, channels) if makers else None

    def _named(self, *vectors: Array, first: int = 0) -> list[tuple[str, int]] | None:
        known = all(id(values) in self._vectors for values in vectors)
        return [(self._vectors[id(values)], first) for values in vectors] if known else None

    def _linear(self, node: Node) -> list[tuple[str, int]] | None:
        """The matrix and the bias of a product, or of some of its columns, if nothing else reads them."""
        if len(self._readers[node]) > 1:
            return None
        first, node = (node.start, node.x) if isinstance(node, Slice) and node.runs == 1 else (0, node)
        biases, node = (self._named(node.bias, first=first), node.x) if isinstance(node, Bias) else ([], node)
        return [(self._names[node.weight], first), *biases] if isinstance(node, MatMul) and biases is not None else None
