"""The steps of a conversion, in order."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from .. import adapters
from ..arguments import checked, texts
from ..calibration.procedure import StageProgress
from ..checkpoint import Checkpoint
from ..checkpoint.names import EMBEDDING, OUTPUT
from ..comparison.check import check_result
from ..comparison.taking import taken
from ..errors import UnsupportedError, UsageError, listing
from ..formats.writing.output_set import OutputSet
from ..formats.writing.target import Request
from ..host import Progress, thread_count
from ..inference.readings import settled
from ..loading import Adapters, Location, as_adapter, as_checkpoint, load, load_whole, with_mmproj
from ..translation import build_graph, canonical_if_sound, require_canonical, runs
from . import card as cards
from .admission import format_name
from .budget import SMALLEST_OUTTYPES
from .calibrating import Calibrating
from .export import Export
from .eyes import Mmproj, plan_mmproj, refuse_lost_changes
from .job import Job
from .mixes import NEEDING_IMPORTANCE
from .modelfile import Modelfile
from .options import AUTO, CalibrationOptions, RunOptions, TypeOptions, with_text_values
from .results import Conversion
from .writing import planned, write

_FOUR_BITS_OR_FEWER = re.compile(r"[it]?q[1234]_|int[234]")
_HINT = "--calibrate auto gives a clearly better model of the same size, and needs no data."
_log = logging.getLogger("ggmlkit")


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
    calibration_effort: str | None = None,
    imatrix: Location | None = None,
    save_imatrix: Location | None = None,
    size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    lossy: bool = False,
    check: bool | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    stage_progress: StageProgress | None = None,
    lora: Adapters = (),
    lora_scaled: Adapters = (),
    base: Location | Checkpoint | None = None,
    modelfile: bool = False,
    card: bool = False,
    mmproj: Location | bool = True,
    take: str | Sequence[str] = (),
    take_from: Location | Checkpoint | None = None,
) -> Conversion | list[Conversion]:
    """Write a model in another format or type. The arguments are the flags of `ggmlkit convert`.

    Several types, as a list or with commas between them, give a list.
    """
    types = TypeOptions(outtype, pure, with_text_values(tensor_types))
    calibration = CalibrationOptions(
        calibrate, calibration_tokens, calibration_effort, imatrix, save_imatrix, size
    )
    running = RunOptions(
        dry_run, force, check is None or check, thread_count(threads), progress, stage_progress
    )

    if isinstance(mmproj, str | os.PathLike):
        source = with_mmproj(as_checkpoint(source), mmproj)
    export = None
    if take or take_from is not None:
        checkpoint = _mended(
            as_checkpoint(source, lora, lora_scaled), take_from, take, base, running.threads
        )
    elif base is None:
        checkpoint = as_checkpoint(source, lora, lora_scaled, for_keys=bool(meta))
        checkpoint = settled(checkpoint, running.threads)
    elif lora or lora_scaled or calibration.are_given or (to or "gguf").lower() != "gguf":
        raise UsageError(
            "--base writes one adapter, as a GGUF and without calibration. "
            "To do more, merge with --lora."
        )
    else:
        export = Export(as_adapter(source), as_checkpoint(base))
        checkpoint = adapters.as_gguf(*export)
        to = "gguf"

    request = Request(
        path=Path(out),
        to=format_name(to, Path(out), checkpoint),
        warn=_log.warning,
        parts=parts,
        group_size=group_size,
        meta=with_text_values(meta),
        remove_meta=texts("remove_meta", remove_meta),
        lossy=lossy,
        keeps_parts=bool(mmproj),
        quantisation_version=quantisation_version,
    )
    jobs = _jobs(checkpoint, request, types, calibration, running.threads)
    if not calibration.are_given and _need_calibration(jobs):
        calibration = replace(calibration, calibrate=AUTO)
        jobs = _jobs(checkpoint, request, types, calibration, running.threads)
    calibration.refuse_unused()
    for note in jobs[0].source.notes:
        _log.info("%s", note)
    eyes = None if export else plan_mmproj(jobs, Path(out))
    if export:
        refuse_lost_changes(export.merged(export.adapter), jobs[0], has_mmproj=False)
    if modelfile:
        for job in jobs:
            job.modelfile = Modelfile(
                export.base if export else None, len(jobs) == 1, force, eyes.path if eyes else None
            )
    if card:
        _plan_cards(jobs, export)
    calibrating = Calibrating(calibration, jobs, running)
    if dry_run:
        outputs = planned(jobs, eyes, calibrating)
    else:
        outputs = write(jobs, eyes, calibrating, export, running)

    results = []
    for job, files in zip(jobs, outputs):
        result = replace(_report(job, files, running), estimate=calibrating.estimate)
        if eyes:
            result = _with_mmproj_in(result, eyes, outputs[len(jobs)])
        if not calibration.are_given and _would_gain(job):
            result = replace(result, notes=(*result.notes, _HINT))
        if (check or (card and check is None)) and not dry_run:
            before = export.merged(export.adapter) if export else checkpoint
            after = load(result.files[0])
            found = check_result(
                before,
                export.merged(after) if export else after,
                bits=min((kind.bits for kind in job.to_quantise.values()), default=None),
                thorough=types.are_several or calibration.are_given or card,
            )
            result = replace(result, check=found)
        results.append(result)
    if card and not dry_run:
        results = _with_cards(jobs, results)
    return results if types.are_several else results[0]


def _plan_cards(jobs: Sequence[Job], export: Export | None) -> None:
    if export or not jobs[0].source.tensors:
        raise UsageError("--card describes a whole model. Leave it out.")
    for job in jobs:
        job.gets_card = True
        cards.refuse_unwritable(job.outputs().folder)


def _with_cards(jobs: Sequence[Job], results: Sequence[Conversion]) -> list[Conversion]:
    """One for each folder that has outputs."""
    paths = {}
    for folder in dict.fromkeys(result.files[0].parent for result in results):
        own = [pair for pair in zip(jobs, results) if pair[1].files[0].parent == folder]
        outtypes = [job.request.outtype or f"{r.bits_per_weight:.2f} bits" for job, r in own]
        paths[folder] = cards.write([result for _, result in own], outtypes, jobs[0].model)
    return [replace(result, card=paths[result.files[0].parent]) for result in results]


def _mended(
    model: Checkpoint,
    donor: Location | Checkpoint | None,
    parts: str | Sequence[str],
    base: Location | Checkpoint | None,
    threads: int,
) -> Checkpoint:
    if donor is None or not parts:
        raise UsageError("--from MODEL and --take PART go together. Give both.")
    if isinstance(base, Checkpoint):
        raise UsageError("with take_from, base is a path. Or give a model that is merged already.")
    if not isinstance(donor, Checkpoint):
        donor, _ = load_whole(donor, base)
    return taken(settled(model, threads), settled(donor, threads), texts("take", parts))


def _jobs(
    checkpoint: Checkpoint,
    request: Request,
    types: TypeOptions,
    calibration: CalibrationOptions,
    threads: int,
) -> list[Job]:
    if calibration.size is not None and (types.outtype or types.pure):
        raise UsageError(
            "--size chooses the types itself. Leave out --outtype and --pure, "
            "or fix some with --tensor-type."
        )
    if calibration.are_given:
        adapters.refuse_alone(checkpoint, request.path)
    if calibration.runs_model:
        _, checkpoint = require_canonical(checkpoint, "calibrate")
        build_graph(checkpoint)
    requests = [
        replace(request, path=path, outtype=name) for name, path in types.outputs(request.path)
    ]
    if calibration.size is not None:
        smallest = SMALLEST_OUTTYPES.get(request.to, SMALLEST_OUTTYPES["gguf"])
        requests = [replace(request, outtype=smallest, chose_types=True)]
    return [Job(checkpoint, each, types, calibration, threads) for each in requests]


def _need_calibration(jobs: Sequence[Job]) -> bool:
    needy = [
        kind
        for job in jobs
        for name, kind in job.to_quantise.items()
        if kind.name in NEEDING_IMPORTANCE and name not in (EMBEDDING, OUTPUT)
    ]
    if needy and not runs(jobs[0].model):
        raise UnsupportedError(
            f"{needy[0]} needs an importance matrix, and ggmlkit cannot run this model to measure "
            "one. Give llama-imatrix's with --imatrix, or choose iq3_s or a larger type."
        )
    if needy:
        _log.info("plain rounding to %s would ruin a model, so it is calibrated.", needy[0])
    return bool(needy)


def _report(job: Job, outputs: OutputSet, running: RunOptions) -> Conversion:
    if running.dry_run and outputs.replaced() and not running.force:
        job.request.warn(
            f"{listing(outputs.replaced())} already exists, so the real run will need --force."
        )
    return job.report(outputs, dry_run=running.dry_run)


def _with_mmproj_in(result: Conversion, eyes: Mmproj, outputs: OutputSet) -> Conversion:
    return replace(
        result,
        files=(*result.files, eyes.path),
        bytes=result.bytes + outputs.size,
        mmproj_bytes=outputs.size,
        notes=(*result.notes, *eyes.projector.notes),
    )


def _would_gain(job: Job) -> bool:
    is_narrow = _FOUR_BITS_OR_FEWER.match(job.request.outtype or "")
    return bool(is_narrow and job.to_quantise) and runs(canonical_if_sound(job.source))
