"""What a calibration will need, from the graph's sizes and this machine's speed."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import Error
from ..graph import Graph
from ..host import available_memory
from .stages import Stage, cut
from .text import CACHE_BYTES

BASE_MEMORY = 350 << 20  # Python, Numba and the rows that are being rounded
# Beside the products, in multiply-adds: for each value that an op makes, and for rounding each weight.
VALUE_COST, WEIGHT_COST = 50, 12_000
SAMPLING_COST = 0.8  # of a forward pass in float32


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory: int  # bytes that no file backs
    scratch: int  # bytes of temporary files


def multiply_adds_per_second() -> float:
    matrix, times = np.ones((1024, 1024), np.float32), []
    for _ in range(3):
        start = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - start)
    return 1024**3 / max(1e-6, min(times))


def forward_work(stages: list[Stage]) -> int:
    """For each token."""
    products = sum(node.weight.size for stage in stages for node in stage.products)
    return products + VALUE_COST * sum(node.width for stage in stages for node in stage.nodes)


def rounding_work(stage: Stage, tokens: int, plans: int) -> float:
    width, weights = stage.input.width, sum(node.weight.size for node in stage.products)
    values = VALUE_COST * sum(node.width for node in stage.nodes)
    forward = values + sum(vars(node)["weight"].size for node in stage.nodes if "weight" in vars(node))
    statistics = width * width / 2 + (2 * weights if stage.residual else width * width)
    factoring = 3 * width**3 + 2 * width * weights + WEIGHT_COST * weights
    return tokens * forward + plans * (tokens * (forward + statistics) + factoring)


def memory(graph: Graph, tokens: int) -> int:
    """The most is taken by the widest covariance and its factors, or else by the cache while sampling."""
    widest = max(stage.input.width for stage in cut(graph))
    cache = min(CACHE_BYTES, tokens * sum(4 * layer.k.width for layer in graph.layers))
    return BASE_MEMORY + max(cache, 40 * widest * widest)


def scratch_bytes(graph: Graph, tokens: int, plans: int) -> int:
    """Activations, and the copy in 8 bits that writes the text. The rounded matrices come on top."""
    stages = cut(graph)
    widths = {node.width for stage in stages for node in stage.live}
    most_of_each = (max(sum(node.width == width for node in stage.live) for stage in stages) + 1 for width in widths)
    activations = 4 * tokens * (1 + plans) * sum(width * count for width, count in zip(widths, most_of_each))
    return activations + sum(node.weight.size for stage in stages for node in stage.products) * 9 // 8


def require(estimate: Estimate, folder: Path, output_bytes: int) -> None:
    if (memory := available_memory()) is not None and memory < estimate.memory:
        raise Error(
            f"calibration needs about {estimate.memory / 1e9:.1f} GB of memory, and {memory / 1e9:.1f} GB are free. "
            "Close other programs, or use --imatrix, which needs little."
        )
    needed = estimate.scratch + output_bytes
    if (free := shutil.disk_usage(folder).free) < needed:
        raise Error(
            f"calibration and its output need about {needed / 1e9:.1f} GB in {folder}, which has {free / 1e9:.1f} GB "
            "free. Make room, write elsewhere, or lower --calibration-tokens."
        )
