"""What a calibration will need, from the graph's sizes and this machine's speed."""

import math
import shutil
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import Error
from ..graph import Graph
from ..graph.ops import ExpertMatMul, Node, Product, Recurrent
from ..host import available_memory
from .stages import Stage, cut
from .text import CACHE_BYTES, LENGTH, cache_bytes

BASE_MEMORY = 350 << 20  # Python, LLVM and the rows that are being rounded
# Beside the products, in multiply-adds: for each value that an op makes or a state holds, and for
# rounding each weight.
VALUE_COST = 50
STATE_COST = 60
WEIGHT_COST = 12_000
SAMPLING_COST = 0.8  # of a forward pass in float32


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory: int  # bytes that no file backs
    scratch: int  # bytes of temporary files


def multiply_adds_per_second() -> float:
    matrix = np.ones((1024, 1024), np.float32)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 1024**3 / max(1e-6, min(times))


def _work(nodes: list[Node]) -> int:
    """For each token."""
    products = sum(node.width * node.weight.width for node in nodes if isinstance(node, Product))
    states = sum(
        STATE_COST * math.prod(node.state_shape) for node in nodes if isinstance(node, Recurrent)
    )
    return products + states + VALUE_COST * sum(node.width for node in nodes)


def forward_work(stages: list[Stage]) -> int:
    """For each token."""
    return _work([*(node for stage in stages for node in stage.nodes), *stages[-1].products])


def rounding_work(stage: Stage, tokens: int, plans: int) -> float:
    first = stage.products[0]
    width = stage.columns
    used = matrices = 1
    if isinstance(first, ExpertMatMul):
        used = first.used
        matrices = first.weight.shape[0]
    forward = _work(stage.nodes)
    weights = sum(node.weight.size for node in stage.products)
    statistics = used * (width * width / 2 + (2 * weights if stage.residual else width * width))
    factoring = 3 * matrices * width**3 + 2 * width * weights + WEIGHT_COST * weights
    return tokens * forward + plans * (tokens * (forward + statistics) + factoring)


def memory(graph: Graph, tokens: int) -> int:
    """The most is taken by the widest covariance and its factors, or else by the cache while
    sampling.
    """
    widest = max(stage.columns for stage in cut(graph))
    cache = min(CACHE_BYTES, cache_bytes(graph, LENGTH) * -(-tokens // LENGTH))
    return BASE_MEMORY + max(cache, 40 * widest * widest)


def _most_values_stored(stages: list[Stage]) -> int:
    """For each token. An array is reused only by a node of the same width, and one is spare."""
    most: Counter[int] = Counter()
    for stage in stages:
        experts = [node for node in stage.nodes if isinstance(node, ExpertMatMul)]
        most |= Counter(node.width for node in {*stage.live, *experts})
    return sum(width * (count + 1) for width, count in most.items())


def scratch_bytes(graph: Graph, tokens: int, plans: int) -> int:
    """Activations, and the copy in 8 bits that writes the text. Rounded matrices come on top."""
    stages = cut(graph)
    activations = 4 * tokens * (1 + plans) * _most_values_stored(stages)
    weights = sum(node.weight.size for stage in stages for node in stage.products)
    return activations + weights * 9 // 8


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
            f"{free / 1e9:.1f} GB free. Make room, write elsewhere, or lower --calibration-tokens."
        )
