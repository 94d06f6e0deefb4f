"""The walk through the model. Each matrix is rounded on the inputs that the rounded ones before it really give,
and aims at the outputs of the original, so that it also makes up for what they got wrong.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..architectures import build_graph
from ..errors import UnsupportedError, listing
from ..graph.ops import Embed, ExpertMatMul
from ..graph.reference import by_expert
from ..host import is_worth_compiling
from ..quant import F32, Array, BlockType, Bytes
from ..registry import Checkpoint, Tensor
from ..registry.sources import Computed
from .activations import Activations
from .encoding import encode
from .imatrix import Importance
from .rescaling import Fold, Folds
from .rounding import Covariance, round_rows
from .scratch import Scratch
from .stages import Stage, cut, readers_of
from .statistics import Statistics, chunks, expert_chunks, mean_squares

WEIGHTS_AT_ONCE = 1 << 23
LEAST_TOKENS_PER_COLUMN = 0.25

Plan = Mapping[str, BlockType]  # the matrices to round


@dataclass
class Calibrated:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # all that changed
    errors: dict[str, float] = field(default_factory=dict)  # of those that were rounded: relative root mean square
    rescaled: bool = False
    warnings: list[str] = field(default_factory=list)


class _Rounding(NamedTuple):
    inputs: Covariance
    # What to add to the next rows of a matrix, so that it gives the teacher's outputs from the student's inputs.
    correction: Callable[[Array], Array]

    @classmethod
    def of(cls, stage: Stage, found: Statistics) -> "_Rounding":
        if stage.residual is None:
            return cls(found.inputs, lambda rows: rows @ found.solution.T)
        remaining = iter(found.solution.T)
        return cls(found.inputs, lambda rows: np.array([next(remaining) for _ in rows]))


class _Student:
    """The model that one plan gives, as far as it has been rounded."""

    def __init__(self, checkpoint: Checkpoint, plan: Plan, scratch: Scratch, teacher: Activations) -> None:
        self.plan, self.result, self._originals = plan, Calibrated(), checkpoint.tensors
        self._rounded = scratch.matrices(checkpoint.tensors, plan)
        self._compiled = is_worth_compiling(sum(checkpoint.tensors[name].size for name in plan))
        self._squares: dict[str, Array] = defaultdict(lambda: np.zeros(2))  # of the errors, and of the weights
        self._stand_ins: dict[Tensor, Tensor] = {}
        self.activations = teacher.follower(self._stand_ins)

    def round(self, name: str, rounding: _Rounding | None, scales: Array, expert: int = 0) -> None:
        """A matrix, or one of a stack. Without a `rounding` each weight gets its nearest code."""
        original, (tensor, blocks), kind = self._originals[name], self._rounded[name], self.plan[name]
        count, step = original.shape[-2], max(1, WEIGHTS_AT_ONCE // original.width)
        for start in range(expert * count, (expert + 1) * count, step):
            stop = min(start + step, (expert + 1) * count)
            rows = original.rows(start, stop).astype(np.float32, copy=False)
            with np.errstate(all="ignore"):
                if rounding is None:
                    blocks[start:stop] = encode(kind, rows, None, compiled=self._compiled)
                else:
                    aim = rows + rounding.correction(rows)
                    blocks[start:stop] = round_rows(kind, aim, rounding.inputs, scales, compiled=self._compiled)
                miss = tensor.rows(start, stop) / scales - rows
                self._squares[name] += np.vdot(miss, miss), np.vdot(rows, rows)
        error, energy = self._squares[name]
        if not math.isfinite(error + energy):
            raise UnsupportedError(f"{name} holds values that {kind} cannot. Check it with `ggmlkit inspect --verify`.")
        self.result.tensors[name] = tensor
        self.result.errors[name] = math.sqrt(error / energy) if energy else 0.0

        def unscaled(start: int, stop: int) -> Bytes:
            return F32.encode(tensor.rows(start, stop) / scales)

        self._stand_ins[original] = replace(original, storage=F32, source=Computed(tensor.source.count, unscaled))

    def can_fold(self, fold: Fold) -> bool:
        rounded = {name for name in self.result.errors if not self.plan[name].layout.has_exponents}
        return all(name in rounded or len(self._originals[name].shape) == 1 for name, _ in fold.makers)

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


def _round_stage(
    stage: Stage, names: list[str], teacher: Activations, student: _Student, fold: Fold | None, *, tied: bool
) -> None:
    found = Statistics.of(chunks(stage, teacher, student.activations), tied=tied)
    scales = np.ones(stage.columns, np.float32)
    if fold and len(names) == len(stage.products) and student.can_fold(fold):
        energies = np.sum([_column_energies(node.weight) for node in stage.products], axis=0)
        own = fold.scales(found.inputs.costs, energies)
        student.fold(fold, own)
        scales = own[fold.channels]
    for name in names:
        student.round(name, _Rounding.of(stage, found), scales)


def _round_experts(stage: Stage, node: ExpertMatMul, names: list[str], teacher: Activations, student: _Student) -> int:
    """Each on the tokens that chose it. Returns how many experts had too few."""
    chosen = {expert: places for expert, *places in by_expert(teacher[node.route]) if _enough(len(places[0]), stage)}
    for expert in range(node.weight.shape[0]):
        rounding = None
        if expert in chosen:
            tokens, slots = chosen[expert]
            found = Statistics.of(expert_chunks(node, tokens, slots, teacher, student.activations))
            rounding = _Rounding.of(stage, found)
        for name in names:
            student.round(name, rounding, np.ones(stage.columns, np.float32), expert)
    return node.weight.shape[0] - len(chosen)


def _enough(tokens: int, stage: Stage) -> bool:
    return tokens >= LEAST_TOKENS_PER_COLUMN * stage.columns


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
    folds, teacher = Folds(graph, names, readers_of(graph)), Activations(sequences, scratch, threads)
    importance: dict[str, Array] = {}
    students = {_Student(checkpoint, plan, scratch, teacher): list[str]() for plan in plans}  # and what they saw seldom
    for stage in cut(graph):
        for activations in (teacher, *(student.activations for student in students)):
            activations.advance(stage)
        first, products = stage.products[0], [names[node.weight] for node in stage.products]
        importance |= dict.fromkeys(products, mean_squares(stage, teacher))
        if not np.isfinite(importance[products[0]]).all():
            raise UnsupportedError(f"the inputs of {products[0]} overflow. Check with `ggmlkit inspect --verify`.")
        tied = any(node.weight in tables for node in stage.products)
        for student, seldom_seen in students.items():
            if not (planned := [name for name in products if name in student.plan]):
                continue
            if isinstance(first, ExpertMatMul):
                count = _round_experts(stage, first, planned, teacher, student)
                seldom_seen += [f"{count} expert{'s' * (count > 1)} of {name}" for name in planned if count]
            elif _enough(sequences.size, stage):
                _round_stage(
                    stage, planned, teacher, student, folds.of(stage) if rescale and not tied else None, tied=tied
                )
            else:
                seldom_seen += planned
        advance(1)
    for student, seldom_seen in students.items():
        if seldom_seen:
            student.result.warnings.append(
                f"{listing(seldom_seen, 3)} saw too few tokens, and got plain rounding. Raise --calibration-tokens."
            )
    return [student.result for student in students], importance
