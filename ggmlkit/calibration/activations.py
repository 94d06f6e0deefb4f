"""One model's values for all the sequences, carried from stage to stage."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from ..graph import ops, reference
from ..graph.backend import Batch, Stretch
from ..graph.cache import Cache, RecurrentStates
from ..quant import Array
from ..registry import Tensor
from ..workers import Workers
from .scratch import Scratch
from .stages import Stage


class Activations:
    def __init__(self, sequences: Array, scratch: Scratch, threads: int) -> None:
        self._sequences, self._scratch, self._threads = sequences, scratch, threads
        self._replaced: Mapping[Tensor, Tensor] = {}
        self._leader: Activations | None = None
        self._stored: dict[ops.Node, Array] = {}  # [tokens of all sequences, width]

    def follower(self, replaced: Mapping[Tensor, Tensor]) -> "Activations":
        """Those of a model in which some matrices are replaced, and more may be from stage to stage.

        It takes each stage after this one, and this one's choice of experts, so that their slots stay comparable.
        """
        other = Activations(self._sequences, self._scratch, self._threads)
        other._replaced, other._leader = replaced, self
        return other

    def __getitem__(self, node: ops.Node) -> Array:
        return self._stored[node]

    @property
    def positions(self) -> Array:
        """Of each row, in its sequence."""
        return np.arange(self._sequences.size) % int(self._sequences.shape[1])

    def advance(self, stage: Stage) -> None:
        products = [node for node in stage.nodes if isinstance(node, ops.MatMul)]
        matrices = {node: self._replaced.get(node.weight, node.weight).numpy() for node in products}
        self._multiply_experts(stage)
        nodes = [node for node in stage.nodes if node not in self._stored]
        kept = {node: self._scratch.borrow((self._sequences.size, node.width)) for node in nodes if node in stage.live}
        length = self._sequences.shape[1]
        no_cache = Cache([], length, lambda layer, slots: [], np.zeros, RecurrentStates([]))

        def run(number: int) -> None:
            tokens = self._sequences[number].tolist()
            rows = slice(number * length, (number + 1) * length)
            batch = Batch(tokens, [-1, *tokens[:-1]], [Stretch(no_cache, range(length), length)], length)
            values = {node: stored[rows] for node, stored in self._stored.items()}
            with np.errstate(all="ignore"):
                for node in nodes:
                    if self._leader and isinstance(node, ops.Route):
                        values[node] = self._leader[node][rows]
                    else:
                        values[node] = _compute(node, batch, matrices, [values[source] for source in node.inputs])
            for node, stored in kept.items():
                stored[rows] = values[node]

        # A sequence for each thread, and not all threads on each product, keeps them busy between the products too.
        with threadpool_limits(1), Workers(self._threads) as pool:
            list(pool.map(run, range(len(self._sequences))))
        for node in self._stored.keys() - stage.live:
            self._scratch.give_back(self._stored.pop(node))
        self._stored |= kept

    def _multiply_experts(self, stage: Stage) -> None:
        """For all sequences at once, so that each expert is decoded once, and only one is in memory."""
        for node in stage.nodes:
            if isinstance(node, ops.ExpertMatMul):
                own = replace(node, weight=self._replaced.get(node.weight, node.weight))
                out = self._scratch.borrow((self._sequences.size, node.width))
                with np.errstate(all="ignore"):
                    self._stored[node] = reference.expert_matmul(own, None, self[node.x], self[node.route], out)


def _compute(node: ops.Node, batch: Batch, matrices: Mapping[ops.MatMul, Array], inputs: list[Array]) -> Array:
    if isinstance(node, ops.MatMul):
        product: Array = inputs[0] @ matrices[node].T.astype(np.float32, copy=False)
        return product
    if isinstance(node, ops.Attention):
        keys, values = np.empty((2, node.kv_heads, len(batch.tokens), node.head_size), np.float32)
        return reference.attend(node, 0, inputs[0], inputs[1], inputs[2], keys, values)
    if isinstance(node, ops.Recurrent):
        return reference.RECURRENCES[type(node)](node, np.zeros(node.state_shape, np.float32), *inputs)
    result: Array = reference.OPS[type(node)](node, batch, *inputs)
    return result
