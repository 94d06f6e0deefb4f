"""What a matrix's inputs are like in the student, the rounded model, and their drift from the
teacher's.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from ..graph.ops import ExpertMatMul, by_expert
from ..quant import Array, CodedType
from .activations import Activations, as_float32
from .products import Factor, add_lower_gram, add_near, exact, mirrored, near
from .rounding import Covariance
from .stages import Stage
from .triangles import root, solved

TOKENS_AT_ONCE = 2048
# Damping is in medians of the inputs' energies, since a few huge channels would ruin their mean.
LEAST_DAMPING = 0.01
DAMPING_FOR_FEW_TOKENS = 4.0  # times the columns over the tokens
DAMPING_FOR_DRIFT = 20.0  # likewise. A fit follows the text's accidents more than rounding does
DAMPING_FOR_TIED = 1.0  # the rows of a tied matrix are also read as they are
# Most heads rest most of their attention on the first token, so an error in its keys and values
# reaches every token.
FIRST_TOKEN_WEIGHT = 16
CORRECTED_SHARE = 0.75  # of the drift. To correct it all would fit the text too closely

# Of some tokens: the student's inputs and their drift, times their emphasis.
Chunks = Iterator[tuple[Array, Array]]


def has_few_tokens(tokens: int, columns: int) -> bool:
    """Then the drift is fitted sooner with an unknown for each token than with one for each
    column.
    """
    return 2 * tokens <= columns


class Statistics:
    def __init__(self, chunks: Chunks, tokens: int, threads: int, *, tied: bool = False) -> None:
        self._threads = threads
        first = next(chunks)
        width, drift_width = (values.shape[1] for values in first)
        covariance = np.zeros((width, width), np.float32)
        pull = np.zeros((width, drift_width), np.float32)
        kept = []
        for x, drift in chain([first], chunks):
            add_lower_gram(covariance, x, threads)
            if tied:
                continue
            if has_few_tokens(tokens, width):
                kept.append((x, drift))
            else:
                add_near(pull, x.T, drift, threads)
        covariance = mirrored(covariance)
        scarcity = width / tokens
        for_drift = LEAST_DAMPING + DAMPING_FOR_DRIFT * scarcity
        # The drift that is to be corrected, as a linear function of the inputs.
        self.solution = pull
        if kept:
            x, drift = map(np.concatenate, zip(*kept))
            ridge = _ridge(covariance, for_drift)
            self.solution = _fitted_by_token(x, CORRECTED_SHARE * drift, ridge, threads)
        elif not tied:
            lower = root(damped(covariance.copy(), for_drift), threads)
            self.solution = solved(lower, CORRECTED_SHARE * pull, threads)
        damping = DAMPING_FOR_TIED if tied else LEAST_DAMPING + DAMPING_FOR_FEW_TOKENS * scarcity
        self._damped = damped(covariance, damping)
        self._covariances: dict[tuple[int, int], Covariance] = {}

    def inputs(self, kind: CodedType) -> Covariance:
        sizes = kind.layout.group, kind.layout.span
        if sizes not in self._covariances:
            self._covariances[sizes] = Covariance.of(self._damped, *sizes, self._threads)
        return self._covariances[sizes]


def _ridge(covariance: Array, damping: float) -> Array:
    """What damping adds to the diagonal."""
    energies = np.diag(covariance)
    typical = np.median(energies) or energies.mean() or 1
    # The second term outweighs the rounding of float32, which could leave the matrix indefinite.
    ridge: Array = damping * typical + 1e-4 * energies
    return ridge


def damped(covariance: Array, damping: float) -> Array:
    """In place."""
    covariance[np.diag_indices(len(covariance))] += _ridge(covariance, damping)
    return covariance


def _fitted_by_token(x: Array, drift: Array, ridge: Array, threads: int) -> Array:
    """With D the ridge, (x' x + D)^-1 x' is also D^-1 x' (x D^-1 x' + I)^-1."""
    scaled = (x / ridge).T
    likeness = exact(x, scaled, threads) + np.eye(len(x), dtype=np.float32)
    return near(scaled, solved(root(likeness, threads), drift, threads), threads)


def _ranges(count: int) -> Iterator[slice]:
    return (slice(start, start + TOKENS_AT_ONCE) for start in range(0, count, TOKENS_AT_ONCE))


def _token_weights(stage: Stage, teacher: Activations, gradients: Array | None) -> Array:
    """[token, 1]. `gradients` are their squared sizes, if those were measured."""
    is_first_key = (stage.makes_keys & (teacher.positions == 0))[:, None]
    weights = np.where(is_first_key, np.float32(FIRST_TOKEN_WEIGHT), 1)
    if gradients is not None:  # by their root, or a few tokens would decide everything
        weights *= np.sqrt(gradients / (np.median(gradients) or 1) + 0.05)
    elif stage.residual:  # norms follow, so an error counts relative to the token's residuals
        stream = teacher[stage.residual[0]]
        energies = np.vecdot(stream, stream)[:, None] + np.float32(1e-30)
        weights *= (np.median(energies) / energies).clip(0.05, 20)
    else:  # and so the first counts as much as its gradient would say
        weights *= weights
    return weights


def chunks(
    stage: Stage, teacher: Activations, student: Activations, gradients: Array | None, threads: int
) -> Chunks:
    """The drift is the inputs' own or, for a product that is added to the residuals, that of the
    sum.
    """
    exact = teacher[stage.input]
    actual = student[stage.input]
    weight = stage.products[0].weight
    product = Factor(as_float32(weight).T, len(exact), threads) if stage.residual else None
    emphasis = np.sqrt(_token_weights(stage, teacher, gradients))
    for rows in _ranges(len(exact)):
        drift = exact[rows] - actual[rows]
        if stage.residual and product:
            residuals, share = stage.residual
            drift = product(drift) + share * (teacher[residuals][rows] - student[residuals][rows])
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
