"""What is asked of a written result before it is published."""

import gc
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..checkpoint import Checkpoint
from ..comparison.pictures import MOST_ERROR, picture_error
from ..errors import Error, UnsupportedError, listing
from ..formats import adapter_files
from ..formats.writing.publish import Staged
from ..inference.sanity import Sanity, measure
from ..loading import load
from ..translation import canonical_if_sound, family_of, is_quantised_folder, runs
from ..translation.mmproj import read as read_mmproj
from .export import Export
from .eyes import Mmproj
from .job import Job

LEAST_DAMAGE = 0.5  # in nats. Sound rounding may take a model across a line that it was close to


class Inputs:
    """Files stay mapped, so a program that writes into one changes the model under our hands."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._before = {path: path.stat() for path in paths if path.exists()}

    def refuse_changes(self) -> None:
        for path, before in self._before.items():
            now = path.stat() if path.exists() else before
            is_changed = (now.st_mtime_ns, now.st_size) != (before.st_mtime_ns, before.st_size)
            if now.st_ino == before.st_ino and is_changed:
                raise Error(
                    f"{path} was changed during the conversion, so the result would mix two "
                    "models. Nothing was written. Convert again when nothing writes to it."
                )


def _refuse_unless_lossy(job: Job, cause: str, remedy: str) -> None:
    if not job.request.lossy:
        raise UnsupportedError(
            f"{cause}. Nothing was written. {remedy}, or pass --lossy to write it anyway."
        )
    job.request.warn(f"{cause}.")


def refuse_nan(job: Job, staged: Staged) -> None:
    """Other files than models, such as an optimiser's state, may hold NaN on purpose."""
    if not staged.with_nan:
        return
    cause = f"the result holds NaN, in {listing(sorted(staged.with_nan))}"
    if family_of(job.model) or adapter_files.is_adapter(job.model):
        _refuse_unless_lossy(job, cause, "Take a save from before the training diverged")
    else:
        job.request.warn(f"{cause}.")


def _reopened(job: Job, staged: Staged) -> Checkpoint:
    result = load(staged.path_of(staged.outputs.files[0]))
    files = result.vocabulary.files if result.vocabulary else ()
    is_own = result.vocabulary and all(
        staged.folder.absolute() in each.absolute().parents for each in files
    )
    return result if is_own else result.replace(vocabulary=job.model.vocabulary)


def _measured(model: Checkpoint, threads: int) -> Sanity | None:
    model = canonical_if_sound(model)
    if runs(model) and model.vocabulary:
        with suppress(UnsupportedError):  # a tokenizer that can only be listed
            return measure(model, threads)
    return None


def _likely_causes(source: Checkpoint) -> str:
    causes = ["it is untrained, or trained on another kind of text"]
    if source.vocabulary and source.vocabulary.origin != "the file":
        causes.append(f"{source.vocabulary.origin} is not its tokenizer")
    if source.overrides:
        causes.append(f"the value set for {listing(source.overrides)} is wrong")
    if is_quantised_folder(source):
        causes.append("its zero points are of another version (see --reading)")
    elif source.format == "hf":
        causes.append("another tool saved it with shifted norms, or with other rows or settings")
    else:
        causes.append("the tool that wrote it got its keys or the order of its rows wrong")
    return "; or ".join(causes)


def _was_sound(before: Sanity, after: Sanity) -> bool:
    return before.predicts_text and before.loss + LEAST_DAMAGE < after.loss


def _guilty_step(
    job: Job, source: Checkpoint, found: Sanity, threads: int
) -> tuple[str, str, Sanity] | None:
    """The step before which the model was sound, the remedy, and how sound it was."""
    before = _measured(source, threads)
    if before and _was_sound(before, found):
        if job.request.edits_keys:
            return "the edit of its keys", "Check --meta and --remove-meta", before
        if job.to_quantise:
            return "quantising", "Choose a type with more bits, or --calibrate auto", before
        return f"writing it as {job.request.to}", "Choose another format or type", before
    base = _measured(source.lineage.base, threads) if source.lineage else None
    if source.lineage and base and _was_sound(base, found):
        names = listing(adapter.name for adapter in source.lineage.adapters)
        return f"the adapter {names}", "Check its scale, and that this is its base", base
    return None


def try_on_text(job: Job, staged: Staged, export: Export | None, threads: int) -> Sanity | None:
    """None for a result that does not run, or has no tokenizer."""
    source = export.merged(export.adapter) if export else job.model
    if not (runs(source) and source.vocabulary and job.source.tensors):
        return None
    try:
        result = _reopened(job, staged)
        found = _measured(export.merged(result) if export else result, threads)
    except Error as error:
        _refuse_unless_lossy(
            job, f"the result does not open ({str(error).rstrip('.')})", "Choose another format"
        )
        return None
    del result
    gc.collect()  # Windows cannot rename a file that is still mapped
    if found is None or found.predicts_text:
        return found
    symptom = (
        f"{found.skill} no better than chance (a loss of {found.loss:.1f}, "
        f"where chance is {found.chance:.1f})"
    )
    guilty = _guilty_step(job, source, found, threads)
    if guilty is None:
        job.request.warn(
            f"the result, like its source, {symptom}. Either {_likely_causes(source)}."
        )
    else:
        step, remedy, before = guilty
        cause = f"the result {symptom}. Before {step}, the loss was {before.loss:.1f}"
        _refuse_unless_lossy(job, cause, remedy)
    return found


def try_on_picture(job: Job, mmproj: Mmproj, staged: Staged, threads: int) -> float | None:
    """How far the tokens that the written tower makes are from those of its source."""
    try:
        written = load(staged.path_of(staged.outputs.files[0]))
        error = picture_error(mmproj.projector, read_mmproj(written, job.model), threads)
    except Error as fault:
        cause = f"the mmproj does not run ({str(fault).rstrip('.')})"
        _refuse_unless_lossy(job, cause, "Give --no-mmproj")
        return None
    del written
    gc.collect()
    if error > MOST_ERROR:
        cause = f"what the mmproj makes of a picture is {error:.0%} off its source's"
        _refuse_unless_lossy(job, cause, "Choose --outtype f32, or give --no-mmproj")
    return error
