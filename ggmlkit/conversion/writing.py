"""From planned jobs to published files: calibrate, write, try, and only then publish."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import Error, listing
from ..formats.writing.output_set import OutputSet, refuse_overwrite, refuse_shared_names
from ..formats.writing.publish import Staged, publish, staging
from . import trial
from .calibrating import Calibrating
from .export import Export
from .eyes import Mmproj
from .job import Job
from .options import RunOptions


def planned(
    jobs: Sequence[Job], mmproj: Mmproj | None, calibrating: Calibrating
) -> list[OutputSet]:
    """One for each job, then the mmproj's, and then any others."""
    sets = [each.outputs() for each in (*jobs, mmproj) if each] + list(calibrating.outputs())
    refuse_shared_names(sets)
    return sets


def _publish_or_keep(written: Sequence[Staged], force: bool) -> None:
    try:
        publish(written, force=force)
    except Error as error:
        kept = [path for staged in written for path in staged.keep()]
        raise type(error)(f"{error} The calibrated result is kept as {listing(kept)}.") from None


def _try(
    jobs: Sequence[Job],
    mmproj: Mmproj | None,
    written: Sequence[Staged],
    export: Export | None,
    running: RunOptions,
) -> None:
    for job, staged in zip(jobs, written):
        trial.refuse_nan(job, staged)
        if running.tries_text:
            job.sanity = trial.try_on_text(job, staged, export, running.threads)
    if mmproj:
        trial.refuse_nan(jobs[0], written[len(jobs)])
    if mmproj and running.tries_text:
        error = trial.try_on_picture(jobs[0], mmproj, written[len(jobs)], running.threads)
        for job in jobs:
            job.sanity = job.sanity and replace(job.sanity, picture_error=error)


def write(
    jobs: Sequence[Job],
    mmproj: Mmproj | None,
    calibrating: Calibrating,
    export: Export | None,
    running: RunOptions,
) -> list[OutputSet]:
    inputs = trial.Inputs(jobs[0].inputs)
    sets = planned(jobs, mmproj, calibrating)
    for outputs in sets:
        refuse_overwrite(outputs, running.force)
    progress = running.progress or (lambda done, total: None)
    with calibrating.done(sum(outputs.size for outputs in sets)) as is_calibrated:
        if is_calibrated:
            sets = planned(jobs, mmproj, calibrating)
        with staging(sets, running.threads, progress) as written:
            try:
                inputs.refuse_changes()
            except Error:
                calibrating.discard()
                raise
            _try(jobs, mmproj, written, export, running)
            if is_calibrated:
                _publish_or_keep(written, running.force)
            else:
                publish(written, force=running.force)
    for job, staged in zip(jobs, written):
        job.warnings += staged.warnings
    return sets
