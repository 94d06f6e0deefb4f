"""A conversion's use of `calibration`, from the first checks to each job's tensors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..calibration import cost, imatrix, sizing
from ..calibration.procedure import Calibration
from ..checkpoint import Checkpoint
from ..checkpoint.names import with_alias
from ..errors import UnsupportedError, UsageError
from ..formats.reading.plain_text import read_text
from ..formats.writing.output_set import OutputSet, nearest_existing, prepare
from .budget import Budget
from .job import Job
from .options import AUTO, CalibrationOptions, RunOptions


def _require_finite(model: Checkpoint) -> None:
    """No text may reach a damaged row, and it would then be found only after the long work."""
    for name, tensor in model.tensors.items():
        if not all(np.isfinite(values).all() for values in tensor.decoded_pieces()):
            raise UnsupportedError(
                f"{with_alias(name, tensor)} holds NaN or infinity, so the model cannot be "
                "calibrated. Check it with `ggmlkit inspect --verify`."
            )


class Calibrating:
    """Making one does all that is quick, and all that can be refused."""

    def __init__(
        self, options: CalibrationOptions, jobs: Sequence[Job], running: RunOptions
    ) -> None:
        self._options = options
        self._jobs = jobs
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
        if job.target.mixes is None:
            raise UnsupportedError(
                f"{job.request.to} cannot mix types, so --size has no choice. Choose gguf."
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
            options.tokens,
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

    def run(self, output_bytes: int) -> bool:
        """Whether there was anything to measure."""
        if self._calibration is None or self.estimate is None:
            return False
        cost.require(self.estimate, self._folder, output_bytes)
        _require_finite(self._jobs[0].source)
        if self._budget:
            self._budget.apply(self._jobs[0], self._calibration.options(self._budget.choices))
        if self._options.text is not None:
            results = self._calibration.run([job.to_quantise for job in self._jobs])
            for job, result in zip(self._jobs, results):
                job.calibrated = result
        return True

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
