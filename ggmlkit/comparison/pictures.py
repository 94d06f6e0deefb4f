"""How two vision towers differ on a small picture."""

import numpy as np

from ..inference.encoder import Encoder
from ..quant import Array, Floats
from ..translation.projector import Projector

GRID = (2, 3)  # of tokens. Any tower can take that corner of a view, in a moment
MOST_ERROR = 0.25  # q8_0 gives a few hundredths


def _pixels(unit: int) -> Array:
    """Waves of three colours, with edges."""
    down, across = np.indices((GRID[0] * unit, GRID[1] * unit)) / unit
    waves = np.stack([np.sin(3 * down), np.cos(2 * across), np.sign(np.sin(5 * down * across))], 2)
    pixels: Array = (127.5 * (1 + waves)).astype(np.uint8)
    return pixels


def _seen_by(projector: Projector, threads: int) -> Floats:
    """NumPy keeps no copy of a matrix, and has nothing to compile."""
    return Encoder(projector, "numpy", threads)(_pixels(projector.config.unit))


def picture_error(reference: Projector, other: Projector, threads: int) -> float:
    """The root mean square of the difference between their tokens, relative to the reference's."""
    theirs = _seen_by(reference, threads)
    ours = _seen_by(other, threads)
    if ours.shape != theirs.shape:
        return float("inf")
    return float(np.linalg.norm(ours - theirs) / max(np.linalg.norm(theirs), np.float32(1e-30)))
