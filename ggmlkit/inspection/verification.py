"""Reading every byte of a model. Its structure, shapes and ranges were checked when it was opened."""

from contextlib import suppress

import numpy as np

from ..errors import DamagedError, UnsupportedError, listing
from ..formats import TARGETS
from ..host import Progress
from ..loading import Location, as_checkpoint
from ..registry import Checkpoint, Tensor
from ..schemas import SCHEMAS
from ..text.tokenizer import Tokenizer

SMALLEST_SUSPECT = 1024  # weights. A small gate may well be all zeros


def _scan(tensor: Tensor) -> tuple[int, bool]:
    """How many values are NaN or infinite, and whether all are zero."""
    bad, zero = 0, True
    for tile in tensor.tiles():
        values = tensor.rows(*tile)
        bad += values.size - int(np.count_nonzero(np.isfinite(values)))
        zero = zero and not bad and not values.any()
    return bad, zero


def verify(model: Location | Checkpoint, *, progress: Progress | None = None) -> list[str]:
    """Raise `DamagedError` unless the model is whole. Returns remarks on what is odd, but may be meant."""
    checkpoint = as_checkpoint(model)
    for check in checkpoint.checks:
        check()
    if checkpoint.tokenizer_fault:
        raise DamagedError(checkpoint.tokenizer_fault)
    if not checkpoint.tensors and checkpoint.format in TARGETS and TARGETS[checkpoint.format].architectures:
        raise DamagedError(f"{checkpoint.name} holds no tensors. If it should be a model, download it again.")
    if checkpoint.vocabulary:
        with suppress(UnsupportedError):  # a kind that can only be listed is no damage
            Tokenizer(checkpoint.vocabulary).encode("text")
    broken, empty, unread = [], [], []
    for done, (name, tensor) in enumerate(checkpoint.tensors.items(), 1):
        label = name if tensor.source_name in ("", name) else f"{name} ({tensor.source_name})"
        try:
            bad, zero = _scan(tensor)
        except UnsupportedError:
            unread.append(label)
            continue
        broken += [f"{label} has {bad:,} NaN or infinite values"] * bool(bad)
        empty += [f"{label} is all zeros"] * (zero and len(tensor.shape) > 1 and tensor.size >= SMALLEST_SUSPECT)
        if progress:
            progress(done, len(checkpoint.tensors))
    # Adapters and optimiser states start as zeros, but a model's own matrices never end so.
    if faults := broken + (empty if checkpoint.architecture in SCHEMAS else []):
        raise DamagedError(
            f"{checkpoint.name} is damaged: {listing(faults)}. Download it again, or remake it from its source."
        )
    remarks = [f"{listing(empty)}."] * bool(empty) + [f"values were not checked in {listing(unread)}."] * bool(unread)
    if checkpoint.architecture not in SCHEMAS or checkpoint.obstacles:
        remarks += ["ggmlkit does not know which tensors this model should have."] * bool(checkpoint.tensors)
    return remarks
