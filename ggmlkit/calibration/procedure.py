"""One calibration, from its text to each plan's tensors."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from ..checkpoint import Checkpoint
from ..quant import Array, BlockType
from ..translation import build_graph
from . import cost, layerwise, sizing, text
from .imatrix import Importance
from .layerwise import Calibrated, Plan
from .scratch import Scratch
from .stages import cut

DEFAULT_TOKENS = 16384
# Told a stage's name, and how much of it is done, of how much.
StageProgress = Callable[[str, int, int], object]
_log = logging.getLogger("ggmlkit")


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class Calibration:
    def __init__(
        self,
        checkpoint: Checkpoint,
        own_text: str | None,
        tokens: int,
        folder: Path,
        threads: int,
        progress: StageProgress | None,
        *,
        saves_matrix: bool,
    ) -> None:
        self._checkpoint = checkpoint
        self._threads = threads
        self._progress = progress
        self._graph = build_graph(checkpoint)
        self._scratch = Scratch(folder)
        self._stages = cut(self._graph)
        self._shape = text.shape_of(checkpoint, tokens)
        count, length = self._shape
        self._tokens = count * length
        self._given = np.empty((0, length), int)
        self._chunks = self._given  # on which the importance matrix is measured
        if own_text is not None:
            self._given = text.from_text(checkpoint, own_text, -(-count // 2), length)
        if own_text and saves_matrix:
            self._chunks = text.chunks(checkpoint, own_text, tokens)
        self._found: Importance = {}
        with threadpool_limits(threads):
            self._rate = cost.multiply_adds_per_second()

    def _sampling_work(self) -> float:
        return (
            cost.SAMPLING_COST * cost.forward_work(self._stages) * (self._tokens - self._given.size)
        )

    def _probes(self, names: Sequence[str]) -> int:
        return len(sizing.probe_groups(names, self._checkpoint.config["layer_count"]))

    def _sizing_work(self, names: Sequence[str]) -> float:
        return (
            self._probes(names)
            * sizing.PROBE_SEQUENCES
            * sizing.PROBE_LENGTH
            * cost.forward_work(self._stages)
        )

    def _rounding_work(self, plans: int) -> float:
        return sum(cost.rounding_work(stage, self._tokens, plans) for stage in self._stages)

    def _matrix_work(self) -> float:
        return self._chunks.size * cost.forward_work(self._stages)

    def estimate(self, plans: int, rounded_bytes: int, sized: Sequence[str]) -> cost.Estimate:
        work = (
            self._sampling_work()
            + self._sizing_work(sized)
            + self._rounding_work(plans)
            + self._matrix_work()
        )
        scratch = cost.scratch_bytes(self._graph, self._tokens, plans) + rounded_bytes
        scratch += sizing.scratch_bytes(self._checkpoint, sized)
        return cost.Estimate(work / self._rate, cost.memory(self._graph, self._tokens), scratch)

    def _stage(self, name: str, work: float, total: int) -> Callable[[int], None]:
        """Announce a stage. Returns what is to be told of each step."""
        _log.info("%s, for about %s.", name, in_words(max(1, work / self._rate)))
        done = 0

        def advance(step: int) -> None:
            nonlocal done
            done += step
            if self._progress:
                self._progress(name, done, total)

        return advance

    @cached_property
    def _sequences(self) -> Array:
        count = self._shape[0] - len(self._given)
        length = self._shape[1]
        if not count:
            return self._given
        advance = self._stage(
            "the model writes its calibration text", self._sampling_work(), count * length
        )
        sampled = text.sampled(
            self._checkpoint, count, length, self._scratch, self._threads, advance
        )
        return np.concatenate([self._given, sampled])

    def _walk(
        self, plans: Sequence[Plan], sequences: Array, advance: Callable[[int], object]
    ) -> tuple[list[Calibrated], Importance]:
        with threadpool_limits(self._threads):
            return layerwise.calibrate(
                self._checkpoint, plans, sequences, self._scratch, self._threads, advance
            )

    def options(self, choices: Mapping[str, Sequence[BlockType]]) -> dict[str, list[sizing.Option]]:
        sequences = self._sequences
        names = list(choices)
        advance = self._stage(
            "measuring what each matrix loses", self._sizing_work(names), self._probes(names)
        )
        few = sequences[:: max(1, len(sequences) // sizing.PROBE_SEQUENCES)]
        _, importance = self._walk([], few, lambda weights: None)
        return sizing.measure(
            self._checkpoint, choices, importance, sequences, self._scratch, self._threads, advance
        )

    def run(self, plans: Sequence[Plan]) -> list[Calibrated]:
        sequences = self._sequences
        advance = self._stage(
            "rounding layer by layer", self._rounding_work(len(plans)), len(self._stages)
        )
        results, self._found = self._walk(plans, sequences, advance)
        if self._chunks.size:
            advance = self._stage(
                "measuring the importance matrix", self._matrix_work(), len(self._stages)
            )
            _, self._found = self._walk([], self._chunks, advance)
        return results

    def importance(self) -> tuple[Importance, tuple[int, ...]]:
        """What `run` found on the user's text, or else on the samples; and the count and length of
        the sequences.
        """
        return self._found, self._chunks.shape if self._chunks.size else self._shape
