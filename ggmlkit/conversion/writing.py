"""From planned jobs to published files: calibrate, write, try, and only then publish."""

from collections.abc import Sequence

from ..errors import Error, listing
from ..formats.writing.output_set import OutputSet, refuse_overwrite, refuse_shared_names
from ..formats.writing.publish import Staged, publish, staging
from . import trial
from .calibrating import Calibrating
from .export import Export
from .job import Job
from .options import RunOptions


def planned(jobs: Sequence[Job], calibrating: Calibrating) -> list[OutputSet]:
    """One for each job, and then any others."""
    sets = [*(job.outputs() for job in jobs), *calibrating.outputs()]
    refuse_shared_names(sets)
    return sets


def _publish_or_keep(written: Sequence[Staged], force: bool) -> None:
    try:
        publish(written, force=force)
    except Error as error:
        kept = [path for staged in written for path in staged.keep()]
        raise type(error)(f"{error} The calibrated result is kept as {listing(kept)}.") from None


def write(
    jobs: Sequence[Job], calibrating: Calibrating, export: Export | None, running: RunOptions
) -> list[OutputSet]:
    inputs = trial.Inputs(jobs[0].inputs)
    sets = planned(jobs, calibrating)
    for outputs in sets:
        refuse_overwrite(outputs, running.force)
    is_calibrated = calibrating.run(sum(outputs.size for outputs in sets))
    if is_calibrated:
        sets = planned(jobs, calibrating)
    progress = running.progress or (lambda done, total: None)
    with staging(sets, running.threads, progress) as written:
        inputs.refuse_changes()
        for job, staged in zip(jobs, written):
            trial.refuse_nan(job, staged)
            if running.tries_text:
                job.sanity = trial.try_on_text(job, staged, export, running.threads)
        if is_calibrated:
            _publish_or_keep(written, running.force)
        else:
            publish(written, force=running.force)
    for job, staged in zip(jobs, written):
        job.warnings += staged.warnings
    return sets
