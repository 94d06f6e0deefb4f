"""A conversion's use of `calibration`, from the first checks to each job's tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

from ..calibration import cost, imatrix, resuming, sizing
from ..calibration.procedure import Calibration
from ..calibration.saved import Saved
from ..errors import UnsupportedError, UsageError
from ..formats.reading.plain_text import read_text
from ..formats.writing.output_set import OutputSet, nearest_existing, prepare
from .budget import Budget
from .job import Job
from .options import AUTO, CalibrationOptions, RunOptions


class Calibrating:
    """Making one does all that is quick, and all that can be refused."""

    def __init__(
        self, options: CalibrationOptions, jobs: Sequence[Job], running: RunOptions
    ) -> None:
        self._options = options
        self._jobs = jobs
        self._threads = running.threads
        self._saved: Saved | None = None
        self._folder = nearest_existing(jobs[0].request.path.parent)
        for job in jobs:
            job.inputs += options.inputs
        self._budget = None if options.size is None else self._guess_types(options.size)
        has_work = options.save_imatrix or any(job.to_quantise for job in jobs)
        if options.are_given and not has_work:
            raise UsageError(
                "nothing would be quantised, so there is nothing to calibrate. "
                "Give a type with --outtype."
            )
        if options.imatrix is not None:
            importance = imatrix.read(Path(options.imatrix), jobs[0].model)
            for job in jobs:
                job.importance = importance
        self._calibration = self._new_calibration(running) if options.runs_model else None
        self.estimate = self._estimate(self._calibration) if self._calibration else None

    def _guess_types(self, size: int | str) -> Budget:
        (job,) = self._jobs
        if not job.planner.mixes_types:
            raise UnsupportedError(
                f"{job.request.to} cannot mix types, so --size has no choice. Choose gguf or mlx."
            )
        budget = Budget.of(size, job)
        budget.apply(job, sizing.guess(job.source, budget.choices))
        return budget

    def _new_calibration(self, running: RunOptions) -> Calibration:
        options = self._options
        own_text = None
        if options.text is not None and options.text != AUTO:
            own_text = read_text(Path(options.text)).replace("\r\n", "\n")
        return Calibration(
            self._jobs[0].source,
            own_text,
            options.effort,
            self._folder,
            running.threads,
            running.stage_progress,
            saves_matrix=options.save_imatrix is not None,
        )

    def _estimate(self, calibration: Calibration) -> cost.Estimate:
        rounded_bytes = sum(
            kind.bytes_for(job.source.tensors[name].size)
            for job in self._jobs
            for name, kind in job.to_quantise.items()
        )
        plans = len(self._jobs) if self._options.text else 0
        sized = list(self._budget.choices) if self._budget else []
        return calibration.estimate(plans, rounded_bytes, sized)

    @contextmanager
    def done(self, output_bytes: int) -> Iterator[bool]:
        """Gives whether there was anything to measure. The jobs read their tensors meanwhile."""
        if self._calibration is None or self.estimate is None:
            yield False
            return
        folder = resuming.folder_beside(self._jobs[0].request.path)
        cost.require(self.estimate, self._folder, output_bytes - Saved(folder, "").size)
        plans = [{name: kind.name for name, kind in job.types.items()} for job in self._jobs]
        layouts = [{kind.variant for kind in job.types.values()} for job in self._jobs]
        budget = self._budget and (self._budget.spare, list(self._budget.choices))
        fingerprint = self._calibration.fingerprint(plans, [*map(sorted, layouts)], budget)
        self._saved = Saved(folder, fingerprint)
        with resuming.keeping(self._saved):
            try:
                with threadpool_limits(1):  # calibration/products.py says why
                    self._run(self._calibration, self._saved)
            except UnsupportedError:  # it would only come again
                self.discard()
                raise
            yield True

    def _run(self, calibration: Calibration, saved: Saved) -> None:
        calibration.write_text(saved)
        if self._budget:
            self._budget.apply(self._jobs[0], calibration.options(self._budget.choices, saved))
        if self._options.text is not None:
            results = calibration.run([job.to_calibrate for job in self._jobs], saved)
            for job, result in zip(self._jobs, results):
                job.calibrated = result

    def discard(self) -> None:
        if self._saved:
            self._saved.drop()

    def outputs(self) -> list[OutputSet]:
        """The importance matrix, if it is to be saved."""
        options = self._options
        if options.save_imatrix is None or self._calibration is None:
            return []
        path = Path(options.save_imatrix)
        source = "the model's own samples"
        if options.text != AUTO:
            source = Path(options.text or "").name
        file = imatrix.planned_file(path, *self._calibration.importance(), source)
        return [prepare([file], self._jobs[0].inputs)]
