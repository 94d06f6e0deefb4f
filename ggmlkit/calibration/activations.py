"""One model's values for all the sequences, carried from stage to stage."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ..checkpoint import Tensor
from ..graph import Batch, ops
from ..graph.batch import PACKED, POSITIONS
from ..graph.interpreter import Formula, interpret
from ..quant import Array
from .products import Factor, each_of
from .scratch import Scratch
from .stages import Stage


def as_float32(weight: Tensor) -> Array:
    return weight.numpy().astype(np.float32, copy=False)


def threads_each(threads: int, sequences: int) -> int:
    """With one each, threads are busy between the products too. Spare ones share in those."""
    return max(1, threads // sequences)


def products_in(
    nodes: Iterable[ops.Node], sequences: Array, threads: int, replaced: Mapping[Tensor, Tensor]
) -> dict[ops.Node, Formula]:
    """Each matrix is decoded once for all the sequences."""

    def formula(node: ops.MatMul) -> Formula:
        matrix = as_float32(replaced.get(node.weight, node.weight))
        factor = Factor(matrix.T, sequences.size, threads_each(threads, len(sequences)))
        return lambda batch, x: factor(x)

    products = [node for node in nodes if isinstance(node, ops.MatMul)]
    return dict(zip(products, each_of(formula, products, threads)))


class Activations:
    def __init__(self, sequences: Array, scratch: Scratch, threads: int) -> None:
        self._sequences = sequences
        self._scratch = scratch
        self._threads = threads
        self._replaced: Mapping[Tensor, Tensor] = {}
        self._leader: Activations | None = None
        self._stored: dict[ops.Node, Array] = {}  # [tokens of all sequences, width]

    def follower(self, replaced: Mapping[Tensor, Tensor]) -> "Activations":
        """Those of a model in which some matrices are replaced, and more may be from stage to
        stage.

        It takes each stage after this one, and this one's choice of experts, so that their slots
        stay comparable.
        """
        other = Activations(self._sequences, self._scratch, self._threads)
        other._replaced = replaced
        other._leader = self
        return other

    def __getitem__(self, node: ops.Node) -> Array:
        return self._stored[node]

    def keep(self, node: ops.Node, values: Array) -> None:
        """Those of an earlier run."""
        self._stored[node] = self._borrow(node)
        self._stored[node][:] = values

    def release(self) -> None:
        while self._stored:
            self._scratch.give_back(self._stored.popitem()[1])

    @property
    def positions(self) -> Array:
        """Of each row, in its sequence."""
        if self._sequences.dtype == PACKED:
            return self._sequences[POSITIONS].ravel()
        return np.arange(self._sequences.size) % int(self._sequences.shape[1])

    def advance(self, stage: Stage) -> None:
        self._multiply_experts(stage)
        given = dict(self._stored)
        if self._leader:
            routes = [node for node in stage.nodes if isinstance(node, ops.Route)]
            given |= {node: self._leader[node] for node in routes}
        nodes = [node for node in stage.nodes if node not in given]
        formulas = products_in(stage.nodes, self._sequences, self._threads, self._replaced)
        new = [node for node in stage.nodes if node in stage.live and node not in self._stored]
        kept = {node: self._borrow(node) for node in new}
        length = self._sequences.shape[1]

        def run(number: int) -> None:
            rows = slice(number * length, (number + 1) * length)
            batch = Batch.whole(self._sequences[number])
            known = {node: values[rows] for node, values in given.items()}
            for node, values in interpret(
                nodes, batch, kept, known=known, formulas=formulas
            ).items():
                kept[node][rows] = values

        each_of(run, range(len(self._sequences)), self._threads)
        for node in self._stored.keys() - stage.live:
            self._scratch.give_back(self._stored.pop(node))
        self._stored |= kept

    def _borrow(self, node: ops.Node) -> Array:
        return self._scratch.borrow((self._sequences.size, node.width))

    def _weight(self, node: ops.Product) -> Tensor:
        return self._replaced.get(node.weight, node.weight)

    def _multiply_experts(self, stage: Stage) -> None:
        """For all sequences at once, so each expert is decoded once, by one thread."""
        each = partial(each_of, threads=self._threads)
        for node in stage.nodes:
            if isinstance(node, ops.ExpertMatMul):
                own = replace(node, weight=self._weight(node))
                with np.errstate(all="ignore"):
                    self._stored[node] = own.multiply(
                        self[node.x], self[node.route], self._borrow(node), each
                    )
