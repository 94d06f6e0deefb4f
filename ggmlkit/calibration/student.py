"""The model that one plan gives, as far as it has been rounded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.sources import Computed
from ..errors import UnsupportedError, listing
from ..graph.ops import ExpertMatMul, Product, by_expert
from ..host import is_worth_compiling
from ..quant import Array, Bytes, CodedType
from .activations import Activations
from .effort import Effort
from .encoding import encode
from .products import Factor, each_of
from .rounding import LANES, Covariance, round_rows
from .saved import Saved
from .sensitivity import Sensitivity, bands
from .stages import Stage
from .statistics import Statistics, chunks, expert_chunks
from .tiers import round_in_tiers

WEIGHTS_AT_ONCE = 1 << 23
LEAST_TOKENS_PER_COLUMN = 0.125
FEWEST_FOR_THREAD = 1 << 17  # weights. With fewer, threads mostly wait for each other in Python

Plan = Mapping[str, CodedType]  # the matrices to round


@dataclass
class Calibrated:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # relative root mean square
    warnings: list[str] = field(default_factory=list)


class _Outcome(NamedTuple):
    """What is saved beside a matrix's rows."""

    checksum: int
    error: float
    unseen: int  # of its matrices, those that saw too few tokens


def _has_enough(tokens: int, stage: Stage) -> bool:
    return tokens >= LEAST_TOKENS_PER_COLUMN * stage.columns


class Student:
    def __init__(
        self,
        names: Mapping[Tensor, str],
        plan: Plan,
        teacher: Activations,
        effort: Effort,
        saved: Saved,
        threads: int,
    ) -> None:
        self._kinds = {tensor: plan[name] for tensor, name in names.items() if name in plan}
        self._names = names
        self._teacher = teacher
        self._effort = effort
        self._saved = saved
        self._threads = threads
        self._compiled = is_worth_compiling(sum(tensor.size for tensor in self._kinds))
        self._outcomes: dict[Tensor, _Outcome] = {}
        self._stand_ins: dict[Tensor, Tensor] = {}
        self.activations = teacher.follower(self._stand_ins)

    def waiting(self, stage: Stage) -> list[Product]:
        """The products whose matrices are neither rounded nor saved."""
        for weight in (node.weight for node in stage.products):
            if weight in self._kinds and weight not in self._outcomes:
                self._recall(weight)
        unrounded = self._kinds.keys() - self._outcomes.keys()
        return [node for node in stage.products if node.weight in unrounded]

    def _recall(self, weight: Tensor) -> None:
        name = self._names[weight]
        record = self._saved.load(name)
        if record and self._saved.has_rows(name, int(record["checksum"])):
            self._take(weight, _Outcome(*(each.item() for each in record.values())))

    def _take(self, weight: Tensor, outcome: _Outcome) -> None:
        kind = self._kinds[weight]
        rows = partial(self._saved.rows, self._names[weight], kind.bytes_for(weight.width))
        source = Computed(weight.source.count, rows)
        self._stand_ins[weight] = Tensor(weight.shape, kind, source, weight.source_name)
        self._outcomes[weight] = outcome

    def result(self) -> Calibrated:
        result = Calibrated()
        seldom_seen = []
        for weight, (_, error, unseen) in self._outcomes.items():
            name = self._names[weight]
            result.tensors[name] = self._stand_ins[weight]
            result.errors[name] = error
            experts = "1 expert" if unseen == 1 else f"{unseen} experts"
            if unseen:
                seldom_seen.append(f"{experts} of {name}" if len(weight.shape) > 2 else name)
        if seldom_seen:
            result.warnings.append(
                f"{listing(seldom_seen, 3)} saw too few tokens, and got plain rounding. "
                "Raise --calibration-tokens."
            )
        return result

    def round_stage(
        self, stage: Stage, sensitivities: Mapping[Product, Sensitivity], *, tied: bool
    ) -> None:
        found = None
        first = stage.products[0]
        tokens = len(self._teacher.positions)
        if not isinstance(first, ExpertMatMul) and _has_enough(tokens, stage):
            by_product = [each.tokens for each in sensitivities.values()]
            sizes = np.sum(by_product, axis=0) if by_product else None
            inputs = chunks(stage, self._teacher, self.activations, sizes, self._threads)
            found = Statistics(inputs, tokens, self._threads, tied=tied)
        for node in self.waiting(stage):
            if isinstance(node, ExpertMatMul):
                self._round_experts(stage, node)
            elif found:
                outputs = sensitivities[node].outputs if sensitivities else []
                self._save(node.weight, self._rounded(stage, node, found, outputs), unseen=0)
            else:
                self._save(node.weight, self._plainly_rounded(node.weight, 0), unseen=1)

    def _round_experts(self, stage: Stage, node: ExpertMatMul) -> None:
        """Each on the tokens that chose it."""
        experts = range(node.weight.shape[0])
        chosen = {
            expert: (tokens, slots)
            for expert, tokens, slots in by_expert(self._teacher[node.route])
            if _has_enough(len(tokens), stage)
        }

        def rounded(expert: int) -> Iterator[tuple[Array, Bytes]]:
            if expert not in chosen:
                return self._plainly_rounded(node.weight, expert)
            tokens, slots = chosen[expert]
            inputs = expert_chunks(node, tokens, slots, self._teacher, self.activations)
            found = Statistics(inputs, len(tokens), self._threads)
            return self._rounded(stage, node, found, [], expert)

        parts = (part for expert in experts for part in rounded(expert))
        self._save(node.weight, parts, unseen=len(experts) - len(chosen))

    def _plainly_rounded(self, weight: Tensor, expert: int) -> Iterator[tuple[Array, Bytes]]:
        for some in _ranges(weight):
            rows = _rows(weight, expert, some)
            yield rows, encode(self._kinds[weight], rows, None, compiled=self._compiled)

    def _rounded(
        self, stage: Stage, node: Product, found: Statistics, outputs: list[Array], expert: int = 0
    ) -> Iterator[tuple[Array, Bytes]]:
        """Some rows, and their blocks."""
        kind = self._kinds[node.weight]
        inputs = found.inputs(kind)
        tokens = len(self._teacher.positions)
        ranges = bands(node) if outputs else _ranges(node.weight)
        # Whole bands keep threads busier than the few rows of a tier do.
        together = min(self._threads, len(ranges)) if outputs else 1
        spare = self._threads // together
        shared = partial(self._round_rows, kind, inputs, spare)
        correction = None if stage.residual else Factor(found.solution.T, node.weight.shape[-2])

        def rounded(index: int) -> tuple[Array, Bytes]:
            rows = _rows(node.weight, expert, ranges[index])
            # So corrected, it comes nearer to the teacher's outputs from the student's inputs.
            aim = rows + (correction(rows) if correction else found.solution[:, ranges[index]].T)
            if not outputs:
                return rows, shared(aim)
            tiers = self._effort.tiers
            return rows, round_in_tiers(kind, aim, outputs[index], tokens, tiers, shared, spare)

        for first in range(0, len(ranges), together):
            yield from each_of(rounded, range(len(ranges))[first : first + together], together)

    def _round_rows(self, kind: CodedType, inputs: Covariance, threads: int, aim: Array) -> Bytes:
        fewest = max(LANES, FEWEST_FOR_THREAD // aim.shape[1])
        size = -(-max(fewest, len(aim) // threads) // LANES) * LANES

        def rounded(rows: Array) -> Bytes:
            with np.errstate(all="ignore"):
                return round_rows(kind, rows, inputs, self._effort.search, compiled=self._compiled)

        return np.concatenate(each_of(rounded, np.split(aim, range(size, len(aim), size)), threads))

    def _save(self, weight: Tensor, parts: Iterator[tuple[Array, Bytes]], *, unseen: int) -> None:
        name = self._names[weight]
        kind = self._kinds[weight]
        squares = np.zeros(2)

        def measured(rows: Array, blocks: Bytes) -> Bytes:
            miss = kind.decode(blocks) - rows
            squares[:] += np.vdot(miss, miss), np.vdot(rows, rows)
            return np.ascontiguousarray(blocks)

        with np.errstate(all="ignore"):
            checksum = self._saved.save_rows(name, (measured(*part) for part in parts))
        error, energy = squares
        if not math.isfinite(error + energy):
            raise UnsupportedError(
                f"{name} holds values that {kind} cannot. Check it with `ggmlkit inspect --verify`."
            )
        outcome = _Outcome(checksum, math.sqrt(error / energy) if energy else 0.0, unseen)
        self._saved.save(name, {key: np.array(each) for key, each in outcome._asdict().items()})
        self._take(weight, outcome)


def _ranges(weight: Tensor) -> list[slice]:
    """Of the rows of a matrix, or of one of a stack."""
    height = weight.shape[-2]
    step = max(1, WEIGHTS_AT_ONCE // weight.width)
    return [slice(start, min(height, start + step)) for start in range(0, height, step)]


def _rows(weight: Tensor, expert: int, some: slice) -> Array:
    first = expert * weight.shape[-2]
    return weight.rows(first + some.start, first + some.stop).astype(np.float32, copy=False)
