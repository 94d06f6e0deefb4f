"""One model's values for all the sequences, carried from stage to stage."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

from ..graph import ops, reference
from ..graph.backend import Batch
from ..graph.cache import Cache
from ..quant import Array
from ..registry import Tensor
from .scratch import Scratch
from .stages import Stage


class Activations:
    def __init__(
        self, sequences: Array, scratch: Scratch, threads: int, replaced: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        """`replaced` gives the matrices that stand in for the graph's own. It may grow between stages."""
        self._sequences, self._scratch, self._threads = sequences, scratch, threads
        self._replaced = {} if replaced is None else replaced
        self._stored: dict[ops.Node, Array] = {}  # [tokens of all sequences, width]

    def __getitem__(self, node: ops.Node) -> Array:
        return self._stored[node]

    @property
    def positions(self) -> Array:
        """Of each row, in its sequence."""
        return np.arange(self._sequences.size) % int(self._sequences.shape[1])

    def advance(self, stage: Stage) -> None:
        products = [node for node in stage.nodes if isinstance(node, ops.MatMul)]
        matrices = {node: self._replaced.get(node.weight, node.weight).numpy() for node in products}
        kept = {
            node: self._scratch.borrow((self._sequences.size, node.width)) for node in stage.nodes if node in stage.live
        }
        length = self._sequences.shape[1]
        no_cache = Cache([], length, lambda layer, slots: [], np.zeros)

        def run(number: int) -> None:
            tokens = self._sequences[number].tolist()
            rows = slice(number * length, (number + 1) * length)
            batch = Batch(tokens, [-1, *tokens[:-1]], 0, length, no_cache, length)
            values = {node: stored[rows] for node, stored in self._stored.items()}
            with np.errstate(all="ignore"):
                for node in stage.nodes:
                    values[node] = _compute(node, batch, matrices, [values[source] for source in node.inputs])
            for node, stored in kept.items():
                stored[rows] = values[node]

        # A sequence for each thread, and not all threads on each product, keeps them busy between the products too.
        with threadpool_limits(1), ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(run, range(len(self._sequences))))
        for node in self._stored.keys() - stage.live:
            self._scratch.give_back(self._stored.pop(node))
        self._stored |= kept


def _compute(node: ops.Node, batch: Batch, matrices: Mapping[ops.MatMul, Array], inputs: list[Array]) -> Array:
    if isinstance(node, ops.MatMul):
        product: Array = inputs[0] @ matrices[node].T.astype(np.float32, copy=False)
        return product
    if isinstance(node, ops.Attention):
        keys, values = np.empty((2, node.kv_heads, len(batch.tokens), node.head_size), np.float32)
        return reference.attend(node, 0, inputs[0], inputs[1], inputs[2], keys, values)
    result: Array = reference.OPS[type(node)](node, batch, *inputs)
    return result
