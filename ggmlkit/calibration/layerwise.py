"""The walk through the model. Each matrix is rounded on the inputs that the rounded ones before it really give,
and aims at the outputs of the original, so that it also makes up for what they got wrong.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..architectures import build_graph
from ..errors import UnsupportedError, listing
from ..graph.ops import Embed
from ..quant import F32, Array, BlockType, Bytes
from ..registry import Checkpoint, Tensor
from ..registry.sources import Computed
from .activations import Activations
from .encoding import is_worth_compiling
from .imatrix import Importance
from .rescaling import Fold, Folds
from .rounding import Covariance, round_rows
from .scratch import Scratch
from .stages import Stage, cut, readers_of

TOKENS_AT_ONCE = 2048
WEIGHTS_AT_ONCE = 1 << 23
# Damping is in medians of the inputs' energies, since a few huge channels would ruin their mean.
LEAST_DAMPING = 0.01
DAMPING_FOR_FEW_TOKENS = 2.5  # times the columns over the tokens
DAMPING_FOR_TIED = 1.0  # the rows of a tied matrix are also read as they are
LEAST_TOKENS_PER_COLUMN = 0.25
# Most heads rest most of their attention on the first token, so an error in its keys and values reaches every token.
FIRST_TOKEN_WEIGHT = 256

Plan = Mapping[str, BlockType]  # the matrices to round


@dataclass
class Calibrated:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # all that changed
    errors: dict[str, float] = field(default_factory=dict)  # of those that were rounded: relative root mean square
    rescaled: bool = False
    warnings: list[str] = field(default_factory=list)


class _Student:
    """The model that one plan gives, as far as it has been rounded."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, sequences: Array, scratch: Scratch, threads: int) -> None:
        self.plan, self.result, self._originals = plan, Calibrated(), checkpoint.tensors
        self._rounded = scratch.matrices(checkpoint.tensors, plan)
        self._compiled = is_worth_compiling(sum(checkpoint.tensors[name].size for name in plan))
        self._stand_ins: dict[Tensor, Tensor] = {}
        self.activations = Activations(sequences, scratch, threads, self._stand_ins)

    def round(self, name: str, correct: Callable[[Array], Array], inputs: Covariance, scales: Array) -> None:
        original, (tensor, blocks), kind = self._originals[name], self._rounded[name], self.plan[name]
        error = energy = 0.0
        for start, stop in original.tiles(WEIGHTS_AT_ONCE):
            rows = original.rows(start, stop).astype(np.float32, copy=False)
            with np.errstate(all="ignore"):
                blocks[start:stop] = round_rows(kind, rows + correct(rows), inputs, scales, compiled=self._compiled)
                miss = tensor.rows(start, stop) / scales - rows
                error, energy = error + float(np.vdot(miss, miss)), energy + float(np.vdot(rows, rows))
        if not math.isfinite(error + energy):
            raise UnsupportedError(f"{name} holds values that {kind} cannot. Check it with `ggmlkit inspect --verify`.")
        self.result.tensors[name] = tensor
        self.result.errors[name] = math.sqrt(error / energy) if energy else 0.0

        def unscaled(start: int, stop: int) -> Bytes:
            return F32.encode(tensor.rows(start, stop) / scales)

        self._stand_ins[original] = replace(original, storage=F32, source=Computed(original.shape[0], unscaled))

    def can_fold(self, fold: Fold) -> bool:
        return all(name in self.result.errors or len(self._originals[name].shape) == 1 for name, _ in fold.makers)

    def fold(self, fold: Fold, scales: Array) -> None:
        """The matrices among the makers are rounded already, and have served. Only their blocks' scales change."""
        self.result.rescaled = True
        for name, first in fold.makers:
            made = slice(first, first + len(scales))
            if name in self.plan:
                layout = self.plan[name].layout
                blocks = self._rounded[name][1][made].reshape(len(scales), -1, layout.size)
                for area, dtype in layout.floats.items():
                    layout.area(blocks, area).view(dtype)[:] /= scales[:, None, None]
            else:
                values = self.result.tensors.get(name, self._originals[name]).numpy()
                values[made] /= scales
                self.result.tensors[name] = Tensor.of(values, self._originals[name].source_name)


def _statistics(stage: Stage, teacher: Activations, student: Activations) -> tuple[Array, Array]:
    """The covariance of the student's inputs, and their products with its drift from the teacher.

    That drift is the inputs' own or, for a product that is added to the residuals, that of the sum.
    """
    exact, actual = teacher[stage.input], student[stage.input]
    matrix = stage.products[0].weight.numpy() if stage.residual else None
    width = stage.input.width
    emphasis = np.where(stage.makes_keys & (teacher.positions == 0), np.float32(FIRST_TOKEN_WEIGHT**0.5), 1)[:, None]
    covariance, pull = np.zeros((width, width)), np.zeros((width, width if matrix is None else len(matrix)))
    for start in range(0, len(exact), TOKENS_AT_ONCE):
        rows = slice(start, start + TOKENS_AT_ONCE)
        x, drift = actual[rows], exact[rows] - actual[rows]
        if stage.residual and matrix is not None:
            residuals, share = stage.residual
            drift = drift @ matrix.T + share * (teacher[residuals][rows] - student[residuals][rows])
        x, drift = x * emphasis[rows], drift * emphasis[rows]
        covariance += x.T @ x
        pull += x.T @ drift
    return covariance, pull


def _correction(stage: Stage, solution: Array) -> Callable[[Array], Array]:
    """What to add to the next rows of a matrix, so that it gives the teacher's outputs from the student's inputs."""
    if stage.residual is None:
        return lambda rows: rows @ solution.T
    remaining = iter(solution.T)
    return lambda rows: np.array([next(remaining) for _ in rows])


def _round_stage(
    stage: Stage, names: list[str], teacher: Activations, student: _Student, fold: Fold | None, *, tied: bool
) -> None:
    covariance, pull = _statistics(stage, teacher, student.activations)
    tokens, width = teacher[stage.input].shape
    damping = DAMPING_FOR_TIED if tied else LEAST_DAMPING + DAMPING_FOR_FEW_TOKENS * width / tokens
    energies = np.diag(covariance).copy()
    # The second term outweighs the rounding of float32 sums, which could leave the matrix indefinite.
    covariance[np.diag_indices(width)] += damping * (np.median(energies) or energies.mean() or 1) + 1e-4 * energies
    solution = (np.zeros_like(pull) if tied else np.linalg.solve(covariance, pull)).astype(np.float32)
    inputs = Covariance.of(covariance)
    del covariance, pull
    scales = np.ones(width, np.float32)
    if fold and len(names) == len(stage.products) and student.can_fold(fold):
        own = fold.scales(inputs.costs, np.sum([_column_energies(node.weight) for node in stage.products], axis=0))
        student.fold(fold, own)
        scales = own[fold.channels]
    for name in names:
        student.round(name, _correction(stage, solution), inputs, scales)


def _column_energies(matrix: Tensor) -> Array:
    energies: Array = np.sum([np.square(matrix.rows(*tile)).sum(axis=0) for tile in matrix.tiles()], axis=0)
    return energies


def calibrate(
    checkpoint: Checkpoint,
    plans: Sequence[Plan],
    sequences: Array,
    scratch: Scratch,
    threads: int,
    advance: Callable[[int], object],
    *,
    rescale: bool,
) -> tuple[list[Calibrated], Importance]:
    """Each plan's result, and the original's importance matrix. `advance` is told of each stage."""
    graph, names = build_graph(checkpoint), {tensor: name for name, tensor in checkpoint.tensors.items()}
    tables = {node.table for node in graph.nodes if isinstance(node, Embed)}
    folds, seldom_seen = Folds(graph, names, readers_of(graph)), []
    importance: dict[str, Array] = {}
    teacher = Activations(sequences, scratch, threads)
    students = [_Student(checkpoint, plan, sequences, scratch, threads) for plan in plans]
    for stage in cut(graph):
        for activations in (teacher, *(student.activations for student in students)):
            activations.advance(stage)
        inputs, products = teacher[stage.input], [names[node.weight] for node in stage.products]
        mean_squares = np.einsum("ti,ti->i", inputs, inputs) / len(inputs)
        if not np.isfinite(mean_squares).all():
            raise UnsupportedError(f"the inputs of {products[0]} overflow. Check with `ggmlkit inspect --verify`.")
        importance |= dict.fromkeys(products, mean_squares[None])
        tied = any(node.weight in tables for node in stage.products)
        if len(inputs) < LEAST_TOKENS_PER_COLUMN * stage.input.width:
            seldom_seen += products
        else:
            fold = folds.of(stage) if rescale and not tied else None
            for student in students:
                if planned := [name for name in products if name in student.plan]:
                    _round_stage(stage, planned, teacher, student, fold, tied=tied)
        advance(1)
    for student in students:
        if plain := [name for name in seldom_seen if name in student.plan]:
            student.result.warnings.append(
                f"{listing(plain, 3)} saw too few tokens, and got plain rounding. Raise --calibration-tokens."
            )
    return [student.result for student in students], importance
