"""One calibration, from its text to each plan's tensors."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ..checkpoint import Checkpoint
from ..inference.packing import Packer
from ..quant import Array, CodedType
from ..translation import build_graph, embedder_of
from . import cost, sizing, text
from .backward import layers_of
from .effort import Effort
from .imatrix import Importance
from .layerwise import Walk
from .lines import packed_sequences
from .resuming import fingerprint
from .saved import Saved
from .scratch import Scratch
from .sensitivity import Sensitivities
from .stages import cut
from .student import Calibrated, Plan
from .tuning import SEQUENCES_IN_STEP, Tuning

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
        effort: Effort,
        folder: Path,
        threads: int,
        progress: StageProgress | None,
        *,
        saves_matrix: bool,
    ) -> None:
        self._checkpoint = checkpoint
        self._effort = effort
        self._threads = threads
        self._progress = progress
        self._graph = build_graph(checkpoint)
        self._scratch = Scratch(folder)
        self._stages = cut(self._graph)
        count, self._length = text.shape_of(checkpoint, effort.tokens)
        length = self._length
        self._window = text.joined_length(checkpoint, count, length)
        self._tokens = count * length
        self._given = np.empty((0, length), int)
        self._chunks = self._given  # on which the importance matrix is measured
        self._openings: list[list[int]] = []
        for_tuning = effort.tuning_steps * SEQUENCES_IN_STEP
        embedder = embedder_of(checkpoint)
        if embedder:
            packer = Packer(checkpoint, embedder)
            self._given = packed_sequences(packer, own_text, count + for_tuning, length)
        else:
            self._plan_text(own_text, count, for_tuning, saves_matrix=saves_matrix)
        self._sequences, self._for_tuning = np.split(self._given, [count])
        self._found: Importance = {}
        self._work = cost.Work(self._graph, effort, self._tokens, self._window)

    def _plan_text(self, own: str | None, count: int, spare: int, *, saves_matrix: bool) -> None:
        """A language model writes the sequences that the user's text does not give."""
        model = self._checkpoint
        if own is not None:
            self._given = text.from_text(model, own, -(-count // 2), self._length)
        if own and saves_matrix:
            self._chunks = text.chunks(model, own, self._effort.tokens)
        self._openings = text.openings_for(model, count - len(self._given), self._length, spare)

    def fingerprint(self, *options: object) -> str:
        texts = self._given.tolist(), self._chunks.tolist(), self._openings
        return fingerprint(self._checkpoint, self._effort, texts, options)

    def _sampling_work(self) -> float:
        return self._work.forward(len(self._openings) * self._length)

    def _probes(self, names: Sequence[str]) -> int:
        return len(sizing.probe_groups(names, self._checkpoint.config["layer_count"]))

    def _sizing_work(self, names: Sequence[str]) -> float:
        tokens = self._probes(names) * sizing.PROBE_SEQUENCES * sizing.PROBE_LENGTH
        return self._work.forward(tokens)

    def _tuning_work(self, plans: int) -> float:
        return plans * self._work.tuning(SEQUENCES_IN_STEP * self._length)

    @cached_property
    def _rate(self) -> float:
        return cost.multiply_adds_per_second(self._threads)

    def estimate(self, plans: int, rounded_bytes: int, sized: Sequence[str]) -> cost.Estimate:
        work = (
            self._sampling_work()
            + self._sizing_work(sized)
            + self._work.gradients() * bool(plans)
            + self._work.rounding(plans)
            + self._tuning_work(plans)
            + self._work.forward(self._chunks.size)
        )
        space = cost.Space(self._graph, self._effort, self._tokens, self._window)
        disk = space.disk(plans) + rounded_bytes + sizing.scratch_bytes(self._checkpoint, sized)
        return cost.Estimate(work / self._rate, space.memory(self._threads), disk)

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

    def write_text(self, saved: Saved) -> None:
        """This comes first."""
        length = self._length
        if not self._openings:
            return
        advance = self._stage(
            "the model writes its calibration text",
            self._sampling_work(),
            len(self._openings) * length,
        )
        sampled = text.sampled(
            self._checkpoint,
            self._openings,
            length,
            self._scratch,
            saved.part("text"),
            self._threads,
            advance,
        )
        sequences = np.concatenate([self._given, sampled])
        self._sequences, self._for_tuning = np.split(sequences, [self._tokens // length])

    @property
    def _windows(self) -> Array:
        return self._sequences.reshape(-1, self._window)

    def _walk(self, sequences: Array, saved: Saved) -> Walk:
        return Walk(self._checkpoint, self._graph, sequences, self._scratch, saved, self._threads)

    def options(
        self, choices: Mapping[str, Sequence[CodedType]], saved: Saved
    ) -> dict[str, list[sizing.Option]]:
        sequences = self._sequences
        names = list(choices)
        advance = self._stage(
            "measuring what each matrix loses", self._sizing_work(names), self._probes(names)
        )
        few = sequences[:: max(1, len(sequences) // sizing.PROBE_SEQUENCES)]
        _, importance = self._walk(few, saved.part("few")).run(lambda stages: None)
        probes = sizing.Probes(self._checkpoint, sequences, self._scratch, self._threads)
        return probes.options(choices, importance, saved.part("size"), advance)

    def _sensitivities(self, saved: Saved) -> Sensitivities | None:
        if not self._effort.tiers:
            return None
        found = Sensitivities(self._graph, saved.part("gradients"))
        advance = self._stage(
            "measuring what the model minds",
            self._work.gradients(),
            3 * len(layers_of(self._graph)),
        )
        found.measure(self._checkpoint, self._windows, self._scratch, self._threads, advance)
        return found

    def _tuned(self, results: list[Calibrated], saved: Saved) -> list[Calibrated]:
        steps = len(results) * self._effort.tuning_steps
        advance = self._stage("tuning the scales", self._tuning_work(len(results)), steps)
        tuned = []
        for number, result in enumerate(results):
            tuning = Tuning(self._checkpoint, result, self._scratch, self._threads)
            tuned.append(tuning.run(self._for_tuning, saved.part(f"tuning{number}"), advance))
        return tuned

    def run(self, plans: Sequence[Plan], saved: Saved) -> list[Calibrated]:
        walk = self._walk(self._windows, saved.part("walk"))
        walk.teach(plans, self._effort, self._sensitivities(saved) if any(plans) else None)
        stages = len(self._stages)
        advance = self._stage("rounding layer by layer", self._work.rounding(len(plans)), stages)
        results, self._found = walk.run(advance)
        if self._effort.tuning_steps and any(plans):
            results = self._tuned(results, saved)
        if self._chunks.size:
            work = self._work.forward(self._chunks.size)
            advance = self._stage("measuring the importance matrix", work, stages)
            _, self._found = self._walk(self._chunks, saved.part("imatrix")).run(advance)
        return results

    def importance(self) -> tuple[Importance, tuple[int, ...]]:
        """What `run` found on the user's text, or else on the samples; and the count and length of
        the sequences.
        """
        return self._found, (self._chunks if self._chunks.size else self._windows).shape
