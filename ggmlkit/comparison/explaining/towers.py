"""Whether the two models see a picture alike: by their towers' settings, and then their weights."""

from collections.abc import Iterator

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...errors import Error, listing
from ...translation import projector_near
from ...translation.projector import SETTING_PREFIX, Projector
from ..settings import changes
from .findings import Fault

LEAST_ERROR = 0.005  # bf16's rounding is a third of that


def _readable(model: Checkpoint, notes: list[str]) -> Projector | None:
    try:
        return projector_near(model)
    except Error as error:
        notes.append(f"towers are not compared: {error}")
        return None


def _is_beyond_rounding(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape:
        return True
    own = ours.numpy()
    values = theirs.numpy()
    bits = min(ours.storage.original.bits, theirs.storage.original.bits)
    allowed = (LEAST_ERROR + 4 * 2**-bits) * np.linalg.norm(values)
    return not (np.array_equal(own, values) or np.linalg.norm(own - values) <= allowed)


def _faults(ours: Projector, theirs: Projector) -> Iterator[Fault]:
    flags = ("--mmproj", theirs.stored.name) if theirs.stored else ()
    if ours.config.name != theirs.config.name:
        cause = f"its tower is {ours.config.name}, and the reference's is {theirs.config.name}"
        yield Fault("config", "clip.projector_type", cause, flags=flags)
        return
    for key, (own, other) in changes(ours.config.as_config(), theirs.config.as_config()).items():
        cause = f"its tower has {own!s:.60}, and the reference's has {other!s:.60}"
        yield Fault("config", SETTING_PREFIX + key, cause, flags=flags)
    common = [name for name in theirs.tensors if name in ours.tensors]
    differing = [
        name for name in common if _is_beyond_rounding(ours.tensors[name], theirs.tensors[name])
    ]
    if differing:
        cause = (
            f"{len(differing)} tensors of its tower differ from the reference's by more than "
            f"rounding explains: {listing(differing, 3)}"
        )
        yield Fault("weights", differing[0], cause, flags=flags)


def faults(model: Checkpoint, reference: Checkpoint, notes: list[str]) -> Iterator[Fault]:
    ours = _readable(model, notes)
    theirs = _readable(reference, notes)
    if ours and theirs:
        yield from _faults(ours, theirs)
    elif theirs:
        notes.append("only the reference takes pictures. To compare towers, give --mmproj.")
