"""Reading every byte of a model. Its structure, shapes and ranges were checked when it was opened."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..architectures import FORMATS, canonical, family_of, is_buffer
from ..architectures.base.architecture import Misspelt
from ..architectures.whisper import Whisper
from ..errors import DamagedError, UnsupportedError, listing
from ..formats.gguf import faults as gguf_faults
from ..host import Progress
from ..loading import Location, as_checkpoint
from ..registry import Checkpoint, Tensor
from ..registry.names import with_alias
from ..text.tokenizer import Tokenizer
from .loadability import verdict

PAGE = 4096
SMALLEST_SUSPECT = 1024  # weights. A small gate may well be all zeros


class _Scan(NamedTuple):
    bad: int  # NaN or infinite values
    all_zero: bool
    gaps: int  # pages of nothing but zero bytes


def _scan(tensor: Tensor) -> _Scan:
    bad, all_zero, gaps = 0, True, 0
    for piece in tensor.pieces():
        data = piece()
        values = tensor.storage.decode(data)
        bad += values.size - int(np.count_nonzero(np.isfinite(values)))
        all_zero = all_zero and not bad and not values.any()
        gaps += int(np.count_nonzero(~data.ravel()[: data.size // PAGE * PAGE].reshape(-1, PAGE).any(axis=1)))
    return _Scan(bad, all_zero and len(tensor.shape) > 1 and tensor.size >= SMALLEST_SUSPECT, gaps)


def _check_all_but_weights(checkpoint: Checkpoint) -> None:
    for check in checkpoint.checks:
        check()
    if checkpoint.tokenizer_fault:
        raise DamagedError(checkpoint.tokenizer_fault)
    if not checkpoint.tensors and checkpoint.format in FORMATS and not checkpoint.format.startswith("tokenizer"):
        raise DamagedError(f"{checkpoint.name} holds no tensors. If it should be a model, download it again.")
    if checkpoint.vocabulary:
        with suppress(UnsupportedError):  # a kind that can only be listed is no damage
            Tokenizer(checkpoint.vocabulary).encode("text")


def _judge_for_runtime(listed: Checkpoint, ours: Checkpoint, judged: dict[str, Any] | None) -> list[str]:
    """Raises for what the program that runs such a file would abort on or misread. Returns remarks."""
    if misspelt := [cause for cause in ours.unsupported if isinstance(cause, Misspelt)]:
        raise DamagedError(f"{listed.name} is damaged: {misspelt[0]}. Download it again.")
    is_whisper_cpp = listed.format == "ggml" and family_of(ours) is Whisper
    if is_whisper_cpp and (fault := Whisper.of(ours).special_token_fault(ours.vocabulary)):
        raise DamagedError(f"whisper.cpp misreads {listed.name}: it has {fault}. Convert it again from its source.")
    if listed.format != "gguf":
        return []
    if faults := list(gguf_faults.damage(listed)):
        causes = "; ".join(fault.cause for fault in faults)
        raise DamagedError(
            f"llama.cpp does not load {listed.name}: {causes}. Mend it with: {faults[0].command(listed)}"
        )
    remarks = [gguf_faults.missing_bytes(listed.vocabulary)] if listed.vocabulary else []
    for fault in judged["faults"] if judged else ():
        opening = "llama.cpp does not load it: " if fault["fatal"] else ""
        remarks.append(f"{opening}{fault['cause']}. Mend it with: {fault['mend']}")
    return list(filter(None, remarks))


def verify(model: Location | Checkpoint, *, progress: Progress | None = None) -> list[str]:
    """Raise `DamagedError` unless the model is whole. Returns remarks on what is odd, but may be meant."""
    remarks: list[str] = verification(as_checkpoint(model), progress)["remarks"]
    return remarks


def verification(checkpoint: Checkpoint, progress: Progress | None) -> dict[str, Any]:
    """What `--verify` adds to the report."""
    ours = canonical(checkpoint)
    _check_all_but_weights(ours)
    judged = verdict(checkpoint)
    remarks = _judge_for_runtime(checkpoint, ours, judged)
    scans, unread = {}, []
    for done, (name, tensor) in enumerate(checkpoint.tensors.items(), 1):
        label = with_alias(name, tensor)
        try:
            if not is_buffer(checkpoint, name):  # a mask may well hold infinities
                scans[label] = _scan(tensor)
        except UnsupportedError:
            unread.append(label)
        if progress:
            progress(done, len(checkpoint.tensors))
    faults = [f"{label} has {scan.bad:,} NaN or infinite values" for label, scan in scans.items() if scan.bad]
    if known := family_of(ours):  # adapters and optimiser states start as zeros, but no model ends so
        faults += [f"{label} is all zeros" for label, scan in scans.items() if scan.all_zero]
    if faults:
        raise DamagedError(
            f"{checkpoint.name} is damaged: {listing(faults)}. Download it again, or remake it from its source."
        )
    if hollow := [label for label, scan in scans.items() if scan.gaps or scan.all_zero]:
        remarks.append(f"long runs of zeros lie in {listing(hollow)}: unused rows, or else gaps in the download.")
    if unread:
        remarks.append(f"values were not checked in {listing(unread)}.")
    if checkpoint.tensors and not known:
        remarks.append("ggmlkit does not know which tensors this model should have.")
    return {"remarks": remarks, "verified": True} | ({"llama_cpp": judged} if judged else {})
