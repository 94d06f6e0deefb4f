"""How far two models' tensors lie apart."""

import math
from typing import Any

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import EMBEDDING, OUTPUT
from ..quant import Array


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
    return tensors
