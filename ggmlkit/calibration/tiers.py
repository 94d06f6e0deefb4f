"""Error feedback from row to row.

With G the covariance of the gradients at a matrix's outputs, errors E cost the trace of E' G E H.
So what `rounding` does for columns can be done for rows. They are dealt into a few tiers, and each
tier aims to cancel the errors of those before it.
"""

from collections.abc import Callable

import numpy as np

from ..quant import Array, Bytes, CodedType
from .products import exact
from .rounding import LANES
from .statistics import damped
from .triangles import root

NEIGHBOURS = 64  # rows, such as a head's, that can best make up for each other
FEWEST_IN_TIER = 2 * LANES
LEAST_DAMPING = 0.02
DAMPING_FOR_FEW_TOKENS = 0.7  # times the rows over the tokens


def _tiers(energies: Array, most: int) -> list[Array]:
    """Of each run of neighbours, the rows that matter most come first."""
    count = max(1, min(most, len(energies) // FEWEST_IN_TIER))
    runs = np.arange(len(energies)) // NEIGHBOURS
    ranks = np.lexsort((-energies, runs)).argsort() - runs * NEIGHBOURS
    order = np.argsort(ranks, kind="stable")
    size = -(-len(order) // count // LANES) * LANES
    return np.split(order, range(size, len(order), size))


def round_in_tiers(
    kind: CodedType,
    aim: Array,
    outputs: Array,
    tokens: int,
    most: int,
    round_rows: Callable[[Array], Bytes],
    threads: int = 1,
) -> Bytes:
    tiers = _tiers(np.diag(outputs), most)
    order = np.concatenate(tiers)
    damping = LEAST_DAMPING + DAMPING_FOR_FEW_TOKENS * len(outputs) / tokens
    lower = root(damped(outputs.take(order, 0).take(order, 1), damping), threads)
    blocks = np.empty((len(aim), kind.bytes_for(aim.shape[1])), np.uint8)
    errors = np.empty_like(aim)
    done = 0
    for rows in tiers:
        own = slice(done, done + len(rows))
        feedback = exact(np.linalg.inv(lower[own, own]), lower[own, :done])
        blocks[rows] = round_rows(aim[rows] + exact(feedback, errors[:done], threads))
        errors[own] = aim[rows] - kind.decode(blocks[rows])
        done += len(rows)
    return blocks
