"""What a matrix's inputs are like in the student, the rounded model, and their drift from the
teacher's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..graph.ops import ExpertMatMul, by_expert
from ..quant import Array
from .activations import Activations
from .rounding import Covariance
from .stages import Stage

TOKENS_AT_ONCE = 2048
# Damping is in medians of the inputs' energies, since a few huge channels would ruin their mean.
LEAST_DAMPING = 0.01
DAMPING_FOR_FEW_TOKENS = 6.0  # times the columns over the tokens
DAMPING_FOR_TIED = 1.0  # the rows of a tied matrix are also read as they are
# Most heads rest most of their attention on the first token, so an error in its keys and values
# reaches every token.
FIRST_TOKEN_WEIGHT = 256

# Of some tokens: the student's inputs and their drift, times their emphasis.
Chunks = Iterator[tuple[Array, Array]]


class Statistics(NamedTuple):
    inputs: Covariance
    solution: Array  # the drift as a linear function of the inputs

    @classmethod
    def of(cls, chunks: Chunks, *, tied: bool = False) -> "Statistics":
        x, drift = next(chunks)
        tokens, width = x.shape
        covariance = (x.T @ x).astype(float)
        pull = (x.T @ drift).astype(float)
        for x, drift in chunks:
            tokens += len(x)
            covariance += x.T @ x
            pull += x.T @ drift
        if tied:
            damping = DAMPING_FOR_TIED
        else:
            damping = LEAST_DAMPING + DAMPING_FOR_FEW_TOKENS * width / tokens
        energies = np.diag(covariance).copy()
        # The second term outweighs the rounding of float32 sums, which could leave the matrix
        # indefinite.
        covariance[np.diag_indices(width)] += (
            damping * (np.median(energies) or energies.mean() or 1) + 1e-4 * energies
        )
        solution = (np.zeros_like(pull) if tied else np.linalg.solve(covariance, pull)).astype(
            np.float32
        )
        return cls(Covariance.of(covariance), solution)


def _ranges(count: int) -> Iterator[slice]:
    return (slice(start, start + TOKENS_AT_ONCE) for start in range(0, count, TOKENS_AT_ONCE))


def chunks(stage: Stage, teacher: Activations, student: Activations) -> Chunks:
    """The drift is the inputs' own or, for a product that is added to the residuals, that of the
    sum.
    """
    exact = teacher[stage.input]
    actual = student[stage.input]
    matrix = stage.products[0].weight.numpy() if stage.residual else None
    is_first_key = stage.makes_keys & (teacher.positions == 0)
    emphasis = np.where(is_first_key, np.float32(FIRST_TOKEN_WEIGHT**0.5), 1)[:, None]
    if stage.residual:  # norms follow, so an error counts relative to the token's residuals
        stream = teacher[stage.residual[0]]
        energies = np.einsum("ti,ti->t", stream, stream)[:, None] + np.float32(1e-30)
        emphasis = np.sqrt((np.median(energies) / energies).clip(0.05, 20))
    for rows in _ranges(len(exact)):
        drift = exact[rows] - actual[rows]
        if stage.residual and matrix is not None:
            residuals, share = stage.residual
            drift = drift @ matrix.T + share * (teacher[residuals][rows] - student[residuals][rows])
        yield actual[rows] * emphasis[rows], drift * emphasis[rows]


def expert_chunks(
    node: ExpertMatMul, tokens: Array, slots: Array, teacher: Activations, student: Activations
) -> Chunks:
    """Of the tokens that chose one expert. Each counts by the share that it gave it."""
    shares = teacher[node.route][tokens, node.used + slots][:, None]
    for part in _ranges(len(tokens)):
        exact = node.rows_for(teacher[node.x], tokens[part], slots[part])
        actual = node.rows_for(student[node.x], tokens[part], slots[part])
        yield actual * shares[part], (exact - actual) * shares[part]


def mean_squares(stage: Stage, teacher: Activations) -> Array:
    """[experts or 1, columns]. An expert that no token chose gets ones."""
    node = stage.products[0]
    x = teacher[stage.input]
    if not isinstance(node, ExpertMatMul):
        means: Array = np.einsum("ti,ti->i", x, x)[None] / len(x)
        return means
    means = np.ones((node.weight.shape[0], node.weight.width), np.float32)
    for expert, tokens, slots in by_expert(teacher[node.route]):
        parts = (node.rows_for(x, tokens[part], slots[part]) for part in _ranges(len(tokens)))
        means[expert] = sum(np.square(part).sum(axis=0) for part in parts) / len(tokens)
    return means
