"""How far two models' tensors lie apart."""

import math
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import EMBEDDING, OUTPUT
from ..nn.embedder_keys import SCORE
from ..quant import Array
from ..translation import family_of


def _misses(ours: Array, theirs: Array) -> Array:
    """NaN equals NaN, and is infinitely far from all else."""
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.where(same, 0, np.nan_to_num(abs(ours - theirs), nan=np.inf, posinf=np.inf))


def distance(ours: Tensor, theirs: Tensor) -> dict[str, Any]:
    """The `error` is relative to our root mean square."""
    if ours.shape != theirs.shape:
        shapes = [list(ours.shape), list(theirs.shape)]
        return {"shapes": shapes, "error": None, "max_difference": None}
    squared_error = energy = largest = 0.0
    for our_piece, their_piece in zip(ours.decoded_pieces(), theirs.decoded_pieces(), strict=True):
        with np.errstate(all="ignore"):
            values = our_piece.astype(np.float64)
            misses = _misses(values, their_piece.astype(np.float64))
            squared_error += float(np.square(misses).sum())
            energy += float(np.square(values[np.isfinite(values)]).sum())
        largest = max(largest, float(misses.max()))
    error = math.inf if squared_error else 0.0
    if energy:
        error = math.sqrt(squared_error / energy)
    return {"error": error, "max_difference": largest}


def comparable(ours: Checkpoint, theirs: Checkpoint) -> dict[str, Tensor]:
    """Our tensors. A tied output is the embedding, and is compared as such with a stored one."""
    tensors = dict(ours.tensors)
    if OUTPUT in theirs.tensors and EMBEDDING in tensors:
        tensors.setdefault(OUTPUT, tensors[EMBEDDING])
    if SCORE in tensors and tensors[SCORE].shape[:-1] == (2,) and ours.config.get("ranks"):
        yes, no = tensors[SCORE].numpy()  # only their difference counts, and a folder holds that
        tensors[SCORE] = Tensor.of((yes - no)[None], SCORE)
    return tensors


def arranged_like(model: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Files of one family may hold two matrices as one, or one as two."""
    family = family_of(other)
    if (
        family is None
        or family is not family_of(model)
        or not (model.canonical and other.canonical)
    ):
        return model
    changes: dict[str, Tensor | None] = {}
    for form in family.of(other).other_gguf_forms():
        held = {name: model.tensors[name].shape for name in form.theirs if name in model.tensors}
        if held == form.theirs:
            changes |= dict.fromkeys(held)
            changes |= zip(form.ours, form.unpack([model.tensors[name] for name in held]))
    if not changes:
        return model
    fusing = {key: value for key, value in other.config.items() if key.startswith("fused_")}
    return model.replace(tensors=changes, config=fusing)
