"""Reading every byte of a model. Its structure was checked when it was opened."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import with_alias
from ..errors import DamagedError, UnsupportedError, listing
from ..formats.gguf import faults as gguf_faults
from ..host import Progress
from ..loading import Location, as_checkpoint
from ..models.speech.whisper import Whisper
from ..nn.table import Misspelt
from ..text.tokenizer import Tokenizer
from ..translation import FORMATS, canonical, family_of, is_buffer
from ..translation.mmproj import is_mmproj
from ..translation.mmproj import read as read_mmproj
from .loadability import verdict
from .vision import require_whole_for_llama_cpp

PAGE = 4096
_LIMITS = ("put_min", "put_max")
SMALLEST_SUSPECT = 1024  # weights. A small gate may well be all zeros


class _Scan(NamedTuple):
    bad: int  # NaN or infinite values
    all_zero: bool
    gaps: int  # pages of nothing but zero bytes


def _scan(tensor: Tensor) -> _Scan:
    bad = 0
    all_zero = True
    gaps = 0
    for piece in tensor.pieces():
        data = piece()
        values = tensor.storage.decode(data)
        bad += values.size - int(np.count_nonzero(np.isfinite(values)))
        all_zero = all_zero and not bad and not values.any()
        gaps += int(
            np.count_nonzero(
                ~data.ravel()[: data.size // PAGE * PAGE].reshape(-1, PAGE).any(axis=1)
            )
        )
    return _Scan(bad, all_zero and len(tensor.shape) > 1 and tensor.size >= SMALLEST_SUSPECT, gaps)


def _check_all_but_weights(checkpoint: Checkpoint) -> None:
    for check in checkpoint.checks:
        check()
    if checkpoint.tokenizer_fault:
        raise DamagedError(checkpoint.tokenizer_fault)
    if (
        not checkpoint.tensors
        and checkpoint.format in FORMATS
        and not checkpoint.format.startswith("tokenizer")
    ):
        raise DamagedError(
            f"{checkpoint.name} holds no tensors. If it should be a model, take a whole copy."
        )
    if checkpoint.vocabulary:
        with suppress(UnsupportedError):  # a kind that can only be listed is no damage
            Tokenizer(checkpoint.vocabulary).encode("text")


def _judge_for_runtime(
    stored: Checkpoint, ours: Checkpoint, judged: dict[str, Any] | None
) -> list[str]:
    """Raises for what the file's own program would abort on or misread. Returns remarks."""
    misspelt = [cause for cause in ours.unsupported if isinstance(cause, Misspelt)]
    if misspelt:
        raise DamagedError(f"{stored.name} is damaged: {misspelt[0]}. Take a sound copy.")
    is_whisper_cpp = stored.format == "ggml" and family_of(ours) is Whisper
    if is_whisper_cpp and (fault := Whisper.of(ours).special_token_fault(ours.vocabulary)):
        raise DamagedError(
            f"whisper.cpp misreads {stored.name}: it has {fault}. Convert it again from its source."
        )
    if stored.format != "gguf":
        return []
    faults = list(gguf_faults.damage(stored))
    if faults:
        causes = "; ".join(fault.cause for fault in faults)
        raise DamagedError(
            f"llama.cpp does not load {stored.name}: {causes}. Mend it with: "
            f"{faults[0].command(stored)}"
        )
    remarks = [gguf_faults.missing_bytes(stored.vocabulary)] if stored.vocabulary else []
    for fault in judged["faults"] if judged else ():
        opening = "llama.cpp does not load it: " if fault["fatal"] else ""
        remarks.append(f"{opening}{fault['cause']}. Mend it with: {fault['mend']}")
    return list(filter(None, remarks))


def require_loadable(checkpoint: Checkpoint, found: dict[str, Any]) -> None:
    """Of what `verification` found."""
    fatal = [fault for fault in found.get("llama_cpp", {}).get("faults", ()) if fault["fatal"]]
    if fatal:
        raise DamagedError(
            f"llama.cpp does not load {checkpoint.name}: {fatal[0]['cause']}. "
            f"Mend it with: {fatal[0]['mend']}"
        )


def verify(model: Location | Checkpoint, *, progress: Progress | None = None) -> list[str]:
    """Raise `DamagedError` unless the model is whole.

    Returns remarks on what is odd, but may be meant.
    """
    checkpoint = as_checkpoint(model)
    found = verification(checkpoint, progress)
    require_loadable(checkpoint, found)
    remarks: list[str] = found["remarks"]
    return remarks


def _scan_all(
    stored: Checkpoint, named: Checkpoint, progress: Progress | None
) -> tuple[dict[str, _Scan], list[str]]:
    """Each of the file's tensors, by a label for messages; and those of types that are unknown."""
    aliases = {tensor.source_name: name for name, tensor in named.tensors.items()}
    scans = {}
    unread = []
    for done, (name, tensor) in enumerate(stored.tensors.items(), 1):
        label = with_alias(aliases.get(name, name), tensor)
        try:
            if not (is_buffer(stored, name) or name.endswith(_LIMITS)):  # which may be infinite
                scans[label] = _scan(tensor)
        except UnsupportedError:
            unread.append(label)
        if progress:
            progress(done, len(stored.tensors))
    return scans, unread


def _is_known_mmproj(stored: Checkpoint) -> bool:
    """Raises for one that is not whole."""
    if is_mmproj(stored):
        with suppress(UnsupportedError):
            require_whole_for_llama_cpp(read_mmproj(stored, None))
            return True
    return False


def verification(checkpoint: Checkpoint, progress: Progress | None) -> dict[str, Any]:
    """What `--verify` adds to the report."""
    ours = canonical(checkpoint)
    _check_all_but_weights(ours)
    stored = checkpoint.stored or checkpoint
    judged = verdict(stored)
    remarks = _judge_for_runtime(stored, ours, judged)
    scans, unread = _scan_all(stored, checkpoint, progress)

    faults = [
        f"{label} has {scan.bad:,} NaN or infinite values"
        for label, scan in scans.items()
        if scan.bad
    ]
    known = family_of(ours) or _is_known_mmproj(ours)
    if known:  # adapters and optimiser states start as zeros, but no model ends so
        faults += [f"{label} is all zeros" for label, scan in scans.items() if scan.all_zero]
    if faults:
        raise DamagedError(
            f"{checkpoint.name} is damaged: {listing(faults)}. "
            "Take a sound copy, or remake it from its source."
        )
    hollow = [label for label, scan in scans.items() if scan.gaps or scan.all_zero]
    if hollow:
        remarks.append(
            f"long runs of zeros lie in {listing(hollow)}: unused rows, or else gaps in the "
            "download."
        )
    if unread:
        remarks.append(f"values were not checked in {listing(unread)}.")
    if checkpoint.tensors and not known:
        remarks.append("ggmlkit does not know which tensors this model should have.")
    if ours.mmproj:
        remarks += verification(ours.mmproj, progress)["remarks"]
        remarks.append(f"{ours.mmproj.name} fits it, by its kind and its sizes.")
    return {"remarks": remarks, "verified": True} | ({"llama_cpp": judged} if judged else {})
