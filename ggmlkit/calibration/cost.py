"""What a calibration will need, from the graph's sizes and this machine's speed."""

import math
import shutil
import timeit
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from ..errors import Error
from ..graph import Graph
from ..graph.ops import Attention, ExpertMatMul, MatMul, Node, Product, Recurrent
from ..host import available_memory
from .backward import OUTPUTS_AT_ONCE, layers_of
from .effort import Effort
from .products import Factor
from .sensitivity import bands
from .stages import Stage, cut
from .statistics import has_few_tokens
from .text import CACHE_BYTES, LENGTH, cache_bytes

BASE_MEMORY = 350 << 20  # Python, LLVM and the rows that are being rounded
# Beside the products, in multiply-adds:
VALUE_COST = 300  # for each value that an op makes
STATE_COST = 200  # and that a state holds
ATTENTION_COST = 8  # for each value of a query, and each token of its window
FACTORING_COST = 2.5  # for the cube of a covariance's width: for rounding, and again for the drift
FEEDBACK_COST = 2.5  # for each weight, each column and each pass over them
WEIGHT_COST = 18000  # for each weight that is rounded
TRY_COST = 1000  # and each scale that is tried for it
DECODING_COST = 1000  # for each weight
SERIAL_SHARE = 0.2  # of the work


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory: int  # bytes that no file backs
    scratch: int  # bytes of temporary files


def multiply_adds_per_second(threads: int) -> float:
    matrix = np.ones((1024, 1024), np.float32)
    factor = Factor(matrix, len(matrix))
    with threadpool_limits(1):
        seconds = min(timeit.repeat(lambda: factor(matrix), number=1, repeat=3))
    return 1024**3 / max(1e-6, seconds) / (SERIAL_SHARE + (1 - SERIAL_SHARE) / threads)


def _covariance_values(nodes: list[Node]) -> int:
    """Of the gradients at the products' outputs."""
    products = [node for node in nodes if isinstance(node, MatMul)]
    return sum(node.width**2 // len(bands(node)) for node in products)


@dataclass(frozen=True)
class _Run:
    graph: Graph
    effort: Effort
    tokens: int
    window: int  # of them, which attend to each other

    @cached_property
    def stages(self) -> list[Stage]:
        return cut(self.graph)

    @cached_property
    def layers(self) -> list[list[Node]]:
        """Without the head."""
        return [layer.nodes for layer in layers_of(self.graph)[:-1]]

    @cached_property
    def weights(self) -> int:
        return sum(node.weight.size for stage in self.stages for node in stage.products)


class Work(_Run):
    """In multiply-adds."""

    def _per_token(self, nodes: list[Node]) -> float:
        work = VALUE_COST * sum(node.width for node in nodes)
        for node in nodes:
            if isinstance(node, Product):
                work += node.width * node.weight.width
            elif isinstance(node, Recurrent):
                work += STATE_COST * math.prod(node.state_shape)
            elif isinstance(node, Attention):
                work += ATTENTION_COST * self.window * node.width
        return work

    def forward(self, tokens: int) -> float:
        return tokens * self._per_token(self.graph.nodes)

    def gradients(self) -> float:
        """Forward, forward again, and backward."""
        if not self.effort.tiers:
            return 0
        covariances = sum(map(_covariance_values, self.layers))
        return 3 * self.forward(self.tokens) + self.tokens * covariances / 2

    def _rounding(self, stage: Stage) -> float:
        """For one plan."""
        first = stage.products[0]
        width = stage.columns
        used = matrices = 1
        if isinstance(first, ExpertMatMul):
            used = first.used
            matrices = first.weight.shape[0]
        weights = sum(node.weight.size for node in stage.products)
        statistics = used * (width * width / 2 + (2 * weights if stage.residual else width * width))
        tries, passes = self.effort.search
        searching = TRY_COST * (2 * tries + 1) * (1 + passes)
        for_weight = FEEDBACK_COST * (1 + 2 * passes) * width + WEIGHT_COST + searching
        seen = self.tokens * used // matrices
        for_drift = seen * seen if has_few_tokens(seen, width) else width * width
        factoring = FACTORING_COST * matrices * width * (width * width + for_drift)
        return self.tokens * statistics + factoring + for_weight * weights

    def rounding(self, plans: int) -> float:
        forward = self.tokens * sum(self._per_token(stage.nodes) for stage in self.stages)
        return forward + plans * (forward + sum(map(self._rounding, self.stages)))

    def tuning(self, tokens_in_step: int) -> float:
        """The teacher goes forward too, and the student is decoded both ways."""
        step = 4 * self.forward(tokens_in_step) + 2 * DECODING_COST * self.weights
        return self.effort.tuning_steps * step


class Space(_Run):
    """In bytes."""

    def _backward_memory(self, nodes: list[Node], threads: int) -> int:
        """A layer's matrices, and each thread's values and sums."""
        matrices = sum(node.weight.size for node in nodes if isinstance(node, MatMul))
        values = self.window * sum(node.width for node in nodes)
        busy = min(threads, self.tokens // self.window)
        return 4 * (matrices + busy * values + (busy + 2) * _covariance_values(nodes))

    def _head_memory(self, threads: int) -> int:
        """Each thread's answers, their probabilities and their gradients."""
        (output,) = self.graph.outputs.values()
        return 4 * 3 * min(threads * OUTPUTS_AT_ONCE, self.tokens * output.width)

    def memory(self, threads: int) -> int:
        """The most is taken by the cache while sampling, by a layer that goes backward, or by the
        widest covariance and its factors.
        """
        cache = min(CACHE_BYTES, cache_bytes(self.graph, LENGTH) * -(-self.tokens // LENGTH))
        backward = max(self._backward_memory(nodes, threads) for nodes in self.layers)
        backward = max(backward, self._head_memory(threads))
        widest = max(stage.columns for stage in self.stages)
        return BASE_MEMORY + max(cache, backward if self.effort.tiers else 0, 32 * widest * widest)

    def _most_values_stored(self) -> int:
        """For each token. An array is reused only by a node of the same width, and one is spare."""
        most: Counter[int] = Counter()
        for stage in self.stages:
            experts = [node for node in stage.nodes if isinstance(node, ExpertMatMul)]
            most |= Counter(node.width for node in {*stage.live, *experts})
        return sum(width * (count + 1) for width, count in most.items())

    def disk(self, plans: int) -> int:
        """Without the rounded matrices."""
        values = self.tokens * (1 + plans) * self._most_values_stored()
        if self.effort.tiers and plans:
            values += self.tokens * sum(nodes[-1].width for nodes in self.layers)
            values += sum(map(_covariance_values, self.layers))
        copy_that_writes_the_text = self.weights * 9 // 8
        return 4 * values + copy_that_writes_the_text


def require(estimate: Estimate, folder: Path, output_bytes: int) -> None:
    memory = available_memory()
    if memory < estimate.memory:
        raise Error(
            f"calibration needs about {estimate.memory / 1e9:.1f} GB of memory, and "
            f"{memory / 1e9:.1f} GB are free. Close other programs, or use --imatrix, which needs "
            "little."
        )
    needed = estimate.scratch + output_bytes
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise Error(
            f"calibration and its output need about {needed / 1e9:.1f} GB in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Make room, write elsewhere, or lower --calibration-effort."
        )
