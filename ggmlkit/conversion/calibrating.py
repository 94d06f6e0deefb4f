"""A conversion's use of `calibration`: its five options, from their checks to each job's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..architectures import build_graph, require_canonical
from ..calibration import cost, imatrix, sizing
from ..calibration.procedure import Calibration, StageProgress
from ..errors import UnsupportedError, UsageError
from ..formats.reading.plain_text import read_text
from ..formats.writing.publish import Delivery, nearest_existing, prepare
from ..loading import Location
from ..registry import Checkpoint
from .budget import Budget
from .job import Job

AUTO = "auto"
TOKEN_RANGE = range(16, (1 << 24) + 1)


def _text_of(path: Path) -> str:
    return read_text(path).replace("\r\n", "\n")


@dataclass
class Calibrating:
    text: Location | None
    tokens: int
    imatrix: Location | None
    save_imatrix: Location | None
    size: int | str | None

    def __post_init__(self) -> None:
        if self.size is not None and self.text is None and self.imatrix is None:
            self.text = AUTO
        self._jobs: Sequence[Job] = ()
        self._folder = Path()
        self.estimate: cost.Estimate | None = None
        self._calibration: Calibration | None = None
        self._budget: Budget | None = None

    @property
    def is_wanted(self) -> bool:
        return self.text is not None or self.imatrix is not None

    @property
    def _inputs(self) -> list[Path]:
        return [Path(each) for each in (self.text, self.imatrix) if each is not None and each != AUTO]

    def check_options(self, *, tokens_given: bool) -> None:
        if self.text is not None and self.imatrix is not None:
            raise UsageError("--calibrate measures what --imatrix would give, and more. Give one of them.")
        for flag, given in (("--save-imatrix", self.save_imatrix is not None), ("--calibration-tokens", tokens_given)):
            if given and self.text is None:
                raise UsageError(f"{flag} goes with --calibrate. Add --calibrate auto, or give it a text file.")
        if self.tokens not in TOKEN_RANGE:
            raise UsageError(f"--calibration-tokens must be from {TOKEN_RANGE[0]} to {TOKEN_RANGE[-1]:,}.")

    def admit(self, checkpoint: Checkpoint) -> Checkpoint:
        """Only a model that runs can be measured."""
        if self.text is None and self.size is None:
            return checkpoint
        checkpoint = require_canonical(checkpoint, "calibrate")[1]
        build_graph(checkpoint)
        return checkpoint

    def prepare(self, jobs: Sequence[Job], threads: int, progress: StageProgress | None) -> None:
        """All that is quick, and all that can be refused."""
        self._jobs, first = jobs, jobs[0]
        self._folder = nearest_existing(first.request.path.parent)
        for job in jobs:
            job.inputs += self._inputs
        if self.size is not None:
            if first.target.mixes is None:
                raise UnsupportedError(f"{first.request.to} cannot mix types, so --size has no choice. Choose gguf.")
            self._budget = Budget.of(self.size, first)
            self._budget.apply(first, sizing.guess(first.source, self._budget.choices))
        if self.is_wanted and not (self.save_imatrix or any(job.to_quantise for job in jobs)):
            raise UsageError(
                "nothing would be quantised, so there is nothing to calibrate. Give a type with --outtype."
            )
        if self.imatrix is not None:
            importance = imatrix.read(Path(self.imatrix), first.source)
            for job in jobs:
                job.importance = importance
        if self.text is not None or self._budget:
            own_text = None if self.text is None or self.text == AUTO else _text_of(Path(self.text))
            self._calibration = Calibration(
                first.source, own_text, self.tokens, self._folder, threads, progress,
                saves_matrix=self.save_imatrix is not None,
            )  # fmt: skip
            rounded = sum(
                kind.bytes_for(job.source.tensors[n].size) for job in jobs for n, kind in job.to_quantise.items()
            )
            sized = list(self._budget.choices) if self._budget else []
            self.estimate = self._calibration.estimate(len(jobs) if self.text else 0, rounded, sized)

    def run(self, output_bytes: int) -> bool:
        """Whether there was anything to measure."""
        if self._calibration is None or self.estimate is None:
            return False
        cost.require(self.estimate, self._folder, output_bytes)
        jobs = self._jobs
        if self._budget:
            self._budget.apply(jobs[0], self._calibration.options(self._budget.choices))
        if self.text is not None:
            rescale = "meta" in jobs[0].target.options  # a file must be able to say that it was
            results = self._calibration.run([job.to_quantise for job in jobs], rescale=rescale)
            for job, result in zip(jobs, results):
                job.calibrated = result
        return True

    def deliveries(self) -> list[Delivery]:
        """Of the importance matrix, if it is to be saved."""
        if self.save_imatrix is None or self._calibration is None:
            return []
        path = Path(self.save_imatrix)
        if any(path.resolve() == job.request.path.resolve() for job in self._jobs):
            raise UsageError(f"{path} cannot be both the model and its importance matrix. Give two names.")
        source = "the model's own samples" if self.text == AUTO else Path(self.text or "").name
        file = imatrix.planned_file(path, *self._calibration.importance(), source)
        return [prepare([file], "", self._jobs[0].inputs)]
