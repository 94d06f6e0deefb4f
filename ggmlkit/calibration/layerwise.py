"""The walk through the model.

Each matrix is rounded on the inputs that the rounded ones before it really give. It aims at the
outputs of the original, so that it also makes up for what they got wrong.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..errors import UnsupportedError, listing
from ..graph.ops import Embed, ExpertMatMul, by_expert
from ..host import is_worth_compiling
from ..quant import Array, BlockType
from ..translation import build_graph
from .activations import Activations
from .encoding import encode
from .imatrix import Importance
from .rounding import Covariance, round_rows
from .scratch import Scratch
from .stages import Stage, cut
from .statistics import Statistics, chunks, expert_chunks, mean_squares

WEIGHTS_AT_ONCE = 1 << 23
LEAST_TOKENS_PER_COLUMN = 0.25

Plan = Mapping[str, BlockType]  # the matrices to round


@dataclass
class Calibrated:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative root mean square
    warnings: list[str] = field(default_factory=list)


class _Rounding(NamedTuple):
    inputs: Covariance
    # What to add to the next rows of a matrix, so that it gives the teacher's outputs from the
    # student's inputs.
    correction: Callable[[Array], Array]

    @classmethod
    def of(cls, stage: Stage, found: Statistics) -> "_Rounding":
        if stage.residual is None:
            return cls(found.inputs, lambda rows: rows @ found.solution.T)
        remaining = iter(found.solution.T)
        return cls(found.inputs, lambda rows: np.array([next(remaining) for _ in rows]))


def _has_enough(tokens: int, stage: Stage) -> bool:
    return tokens >= LEAST_TOKENS_PER_COLUMN * stage.columns


class _Student:
    """The model that one plan gives, as far as it has been rounded."""

    def __init__(
        self, checkpoint: Checkpoint, plan: Plan, scratch: Scratch, teacher: Activations
    ) -> None:
        self.plan = plan
        self._result = Calibrated()
        self._teacher = teacher
        self._originals = checkpoint.tensors
        self._rounded = scratch.matrices(checkpoint.tensors, plan)
        self._compiled = is_worth_compiling(sum(checkpoint.tensors[name].size for name in plan))
        # The sums of the squared errors, and of the squared weights.
        self._squares: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        self._seldom_seen: list[str] = []
        self._stand_ins: dict[Tensor, Tensor] = {}
        self.activations = teacher.follower(self._stand_ins)

    def round_stage(self, stage: Stage, names: list[str], *, tied: bool) -> None:
        first = stage.products[0]
        if isinstance(first, ExpertMatMul):
            self._round_experts(stage, first, names)
        elif _has_enough(len(self._teacher.positions), stage):
            found = Statistics.of(chunks(stage, self._teacher, self.activations), tied=tied)
            for name in names:
                self._round(name, _Rounding.of(stage, found))
        else:
            self._seldom_seen += names

    def result(self) -> Calibrated:
        if self._seldom_seen:
            self._result.warnings.append(
                f"{listing(self._seldom_seen, 3)} saw too few tokens, and got plain rounding. "
                "Raise --calibration-tokens."
            )
        return self._result

    def _round_experts(self, stage: Stage, node: ExpertMatMul, names: list[str]) -> None:
        """Each on the tokens that chose it."""
        chosen = {
            expert: (tokens, slots)
            for expert, tokens, slots in by_expert(self._teacher[node.route])
            if _has_enough(len(tokens), stage)
        }
        for expert in range(node.weight.shape[0]):
            rounding = None
            if expert in chosen:
                inputs = expert_chunks(node, *chosen[expert], self._teacher, self.activations)
                rounding = _Rounding.of(stage, Statistics.of(inputs))
            for name in names:
                self._round(name, rounding, expert)
        seldom = node.weight.shape[0] - len(chosen)
        if seldom:
            experts = "1 expert" if seldom == 1 else f"{seldom} experts"
            self._seldom_seen += [f"{experts} of {name}" for name in names]

    def _round(self, name: str, rounding: _Rounding | None, expert: int = 0) -> None:
        """A matrix, or one of a stack. Without a `rounding` each weight gets its nearest code."""
        original = self._originals[name]
        kind = self.plan[name]
        tensor, blocks = self._rounded[name]
        height = original.shape[-2]
        step = max(1, WEIGHTS_AT_ONCE // original.width)
        end = (expert + 1) * height
        for start in range(expert * height, end, step):
            stop = min(start + step, end)
            rows = original.rows(start, stop).astype(np.float32, copy=False)
            with np.errstate(all="ignore"):
                if rounding is None:
                    blocks[start:stop] = encode(kind, rows, None, compiled=self._compiled)
                else:
                    aim = rows + rounding.correction(rows)
                    blocks[start:stop] = round_rows(
                        kind, aim, rounding.inputs, compiled=self._compiled
                    )
                miss = tensor.rows(start, stop) - rows
                self._squares[name] += np.vdot(miss, miss), np.vdot(rows, rows)
        error, energy = self._squares[name]
        if not math.isfinite(error + energy):
            raise UnsupportedError(
                f"{name} holds values that {kind} cannot. Check it with `ggmlkit inspect --verify`."
            )
        self._result.tensors[name] = tensor
        self._result.errors[name] = math.sqrt(error / energy) if energy else 0.0
        self._stand_ins[original] = tensor


def calibrate(
    checkpoint: Checkpoint,
    plans: Sequence[Plan],
    sequences: Array,
    scratch: Scratch,
    threads: int,
    advance: Callable[[int], object],
) -> tuple[list[Calibrated], Importance]:
    """Each plan's result, and the original's importance matrix. `advance` is told of each stage."""
    graph = build_graph(checkpoint)
    names = {tensor: name for name, tensor in checkpoint.tensors.items()}
    tables = {node.table for node in graph.nodes if isinstance(node, Embed)}
    teacher = Activations(sequences, scratch, threads)
    students = [_Student(checkpoint, plan, scratch, teacher) for plan in plans]
    importance: Importance = {}
    for stage in cut(graph):
        teacher.advance(stage)
        matrices = [names[node.weight] for node in stage.products]
        squares = mean_squares(stage, teacher)
        if not np.isfinite(squares).all():
            raise UnsupportedError(
                f"the inputs of {matrices[0]} overflow. Check with `ggmlkit inspect --verify`."
            )
        importance |= dict.fromkeys(matrices, squares)
        is_tied = any(node.weight in tables for node in stage.products)
        for student in students:
            student.activations.advance(stage)
            planned = [name for name in matrices if name in student.plan]
            if planned:
                student.round_stage(stage, planned, tied=is_tied)
        advance(1)
    return [student.result() for student in students], importance
