"""The steps of a conversion, in order."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, overload

from .. import adapters
from ..architectures import canonical_if_sound, runs
from ..arguments import checked, require
from ..calibration.procedure import DEFAULT_TOKENS, StageProgress
from ..errors import UsageError, listing
from ..formats.writing.publish import Delivery, publish, require_vacancy
from ..formats.writing.target import Request
from ..host import Progress, thread_count
from ..loading import Adapters, Location, as_adapter, as_checkpoint, load
from ..registry import Checkpoint
from .admission import format_name
from .budget import SMALLEST_OUTTYPE
from .calibrating import Calibrating
from .checking import check_result
from .job import Job
from .mixes import ALIASES
from .results import Conversion

TYPE_FIELD = "{type}"
_FOUR_BITS_OR_FEWER = re.compile(r"i?q[234]_")
_HINT = "--calibrate auto gives a clearly better model of the same size, and needs no data."


class Export(NamedTuple):
    """What --base is given."""

    adapter: Checkpoint
    base: Checkpoint

    def compared_with(self, written: Path) -> tuple[Checkpoint, Checkpoint]:
        before, after = (
            adapters.merged(self.base, [(each, 1)], tokenizers=False) for each in (self.adapter, load(written))
        )
        return before, after


@overload
def convert(
    source: Location | Checkpoint, out: Location, *, outtype: list[str], **options: Any
) -> list[Conversion]: ...
@overload
def convert(
    source: Location | Checkpoint, out: Location, *, outtype: str | None = ..., **options: Any
) -> Conversion: ...
@checked  # type: ignore[misc]
def convert(
    source: Location | Checkpoint,
    out: Location,
    *,
    to: str | None = None,
    outtype: str | Sequence[str] | None = None,
    pure: bool = False,
    tensor_types: Mapping[str, str] | None = None,
    meta: Mapping[str, str] | None = None,
    remove_meta: str | Sequence[str] = (),
    parts: int | None = None,
    group_size: int | None = None,
    quantisation_version: int | None = None,
    calibrate: Location | None = None,
    calibration_tokens: int | None = None,
    imatrix: Location | None = None,
    save_imatrix: Location | None = None,
    size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    lossy: bool = False,
    check: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    stage_progress: StageProgress | None = None,
    lora: Adapters = (),
    lora_scaled: Adapters = (),
    base: Location | Checkpoint | None = None,
    modelfile: bool = False,
) -> Conversion | list[Conversion]:
    """Write a model in another format or type. The arguments are the flags of `ggmlkit convert`.

    Several types, as a list or with commas between them, give a list.
    """
    threads, export = thread_count(threads), None
    if base is None:
        checkpoint = as_checkpoint(source, lora, lora_scaled, for_keys=bool(meta))
    elif lora or lora_scaled or calibrate or imatrix or size is not None or (to or "gguf").lower() != "gguf":
        raise UsageError("--base writes one adapter, as a GGUF and without calibration. To do more, merge with --lora.")
    else:
        export = Export(as_adapter(source), as_checkpoint(base))
        checkpoint, to = adapters.as_gguf(*export), "gguf"
    several = outtype is not None and (not isinstance(outtype, str) or "," in outtype)
    for key, value in (*(meta or {}).items(), *(tensor_types or {}).items()):
        require(f"the value of {key}", value, str)
    globs = tuple(
        require("remove_meta", glob, str) for glob in ([remove_meta] if isinstance(remove_meta, str) else remove_meta)
    )
    if size is not None and (outtype or pure):
        raise UsageError(
            "--size chooses the types itself. Leave out --outtype and --pure, or fix some with --tensor-type."
        )
    tokens = DEFAULT_TOKENS if calibration_tokens is None else calibration_tokens
    calibrating = Calibrating(calibrate, tokens, imatrix, save_imatrix, size)
    calibrating.check_options(tokens_given=calibration_tokens is not None)
    to = format_name(to, Path(out), checkpoint)
    if calibrating.is_wanted:
        adapters.refuse_alone(checkpoint, Path(out))
    checkpoint = calibrating.admit(checkpoint)
    jobs = []
    for name, path in _outputs(outtype, out, several=several):
        kind = SMALLEST_OUTTYPE if size is not None else ALIASES.get(name, name) if name else None
        request = Request(path, to, kind, parts, group_size, meta or {}, lossy, quantisation_version, size is not None)
        request.remove_meta = globs
        jobs.append(Job(checkpoint, request, pure, tensor_types or {}, calibrated=calibrating.is_wanted))
    if modelfile:
        for job in jobs:
            job.add_modelfile(export.base if export else None, alone=len(jobs) == 1)
    calibrating.prepare(jobs, threads, stage_progress)
    deliveries = [job.delivery() for job in jobs]
    if not dry_run:
        for delivery in (*deliveries, *calibrating.deliveries()):
            require_vacancy(delivery, force)
        if calibrating.run(sum(delivery.size for delivery in deliveries)):
            deliveries = [job.delivery() for job in jobs]
        for delivery in (*deliveries, *calibrating.deliveries()):
            publish(delivery, threads, progress or (lambda done, total: None), force=force)
    results = []
    for job, delivery in zip(jobs, deliveries):
        result = replace(_report(job, delivery, dry_run=dry_run, force=force), estimate=calibrating.estimate)
        if not calibrating.is_wanted and _would_gain(job):
            result = replace(result, notes=(*result.notes, _HINT))
        if check and not dry_run:
            thorough = several or calibrating.is_wanted
            pair = export.compared_with(result.files[0]) if export else (checkpoint, load(result.files[0]))
            found = check_result(*pair, quantised=bool(job.to_quantise), thorough=thorough)
            result = replace(result, check=found)
        results.append(result)
    return results if several else results[0]


def _outputs(outtype: str | Sequence[str] | None, out: Location, *, several: bool) -> list[tuple[str | None, Path]]:
    """Each type, and where it goes."""
    if not (outtype or several):
        return [(None, Path(out))]
    names = [
        require("outtype", name, str).strip().lower()
        for name in (outtype.split(",") if isinstance(outtype, str) else outtype or ())
    ]
    if not names or not all(names) or len(set(names)) < len(names):
        raise UsageError("--outtype has an empty or a repeated type. Give each once, as in q4_k_m,q8_0.")
    if len(names) > 1 and TYPE_FIELD not in str(out):
        raise UsageError(f"several types need several names. Put {TYPE_FIELD} in OUT, as in model-{TYPE_FIELD}.gguf.")
    return [(name, Path(str(out).replace(TYPE_FIELD, name))) for name in names]


def _report(job: Job, delivery: Delivery, *, dry_run: bool, force: bool) -> Conversion:
    if dry_run and delivery.replaced and not force:
        job.request.warn(f"{listing(delivery.replaced)} already exists, so the real run will need --force.")
    return job.report(delivery, dry_run=dry_run)


def _would_gain(job: Job) -> bool:
    narrow = _FOUR_BITS_OR_FEWER.match(job.request.outtype or "")
    return bool(narrow and job.to_quantise) and runs(canonical_if_sound(job.source))
