"""How much of the difference between two tensors their types explain."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.sources import Window
from ...quant import Array, BlockType, Floats

BF16_ERROR = 2.0**-9  # always allowed, since a model may have been saved so on its way
ERROR_AT_NO_BITS = 2.2  # a block type misses by about this, halved for each bit of a weight
# Calibration trades the error of weights for that of outputs, and reaches half of these.
TENSOR_MARGIN = 4
ROW_MARGIN = 6
MOST_ERROR = 0.9  # zeros give 1, and unrelated values 1.4
SAMPLE_ROWS = 256
SAMPLE_COLUMNS = 2048
FLOAT_GROUP = 32
NEAR_TIE = 5e-4  # of the values' size: two tools' sums of one adapter may differ so


def is_coarse(tensor: Tensor) -> bool:
    return tensor.storage.original.bits < 12


def size(values: Array) -> float:
    """The root mean square."""
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def sample_of(tensor: Tensor) -> Floats:
    """Rows from all over it."""
    count = tensor.source.count
    runs = range(0, count, max(8, 8 * -(-count // SAMPLE_ROWS)))
    rows = [tensor.rows(start, min(start + 8, count)) for start in runs]
    return np.concatenate(rows, dtype=np.float32)


@dataclass
class Pair:
    """A tensor, and the reference's of the same shape. Errors are relative to the latter."""

    name: str
    ours: Tensor
    theirs: Tensor

    @cached_property
    def usual_error(self) -> float:
        coarse = [
            each.storage.original.bits for each in (self.ours, self.theirs) if is_coarse(each)
        ]
        return float(
            np.linalg.norm([BF16_ERROR, *(ERROR_AT_NO_BITS * 2**-bits for bits in coarse)])
        )

    @property
    def allowed_error(self) -> float:
        return min(MOST_ERROR, TENSOR_MARGIN * self.usual_error)

    @cached_property
    def _by_row(self) -> tuple[Array, Array]:
        """The squared errors, and the reference's squared values. NaN is infinitely wrong."""
        count = min(self.ours.source.count, self.theirs.source.count)
        errors = np.zeros(count)
        energies = np.zeros(count)
        for start, stop in min(self.ours, self.theirs, key=lambda each: each.size).tiles():
            wanted = self.theirs.rows(start, stop).astype(np.float32, copy=False)
            with np.errstate(all="ignore"):
                misses = self.ours.rows(start, stop) - wanted
                errors[start:stop] = np.einsum("ij,ij->i", misses, misses)
                energies[start:stop] = np.einsum("ij,ij->i", wanted, wanted)
        return np.where(np.isnan(errors), np.inf, errors), energies

    @property
    def error(self) -> float:
        errors, energies = self._by_row
        return float(np.sqrt(errors.sum() / max(energies.sum(), 1e-30)))

    @cached_property
    def wrong_rows(self) -> Array:
        """Rows that are all but zero count as of a small size, since no type keeps them well."""
        errors, energies = self._by_row
        limit = min(MOST_ERROR, ROW_MARGIN * self.usual_error)
        return np.flatnonzero(errors > limit**2 * np.maximum(energies, 1e-3 * energies.mean()))

    @property
    def is_far(self) -> bool:
        return self.error > self.allowed_error or len(self.wrong_rows) > 0

    @property
    def has_sound_rest(self) -> bool:
        """Whether the other rows are most of it, and have no more error than is usual."""
        errors, energies = (np.delete(each, self.wrong_rows) for each in self._by_row)
        is_usual = errors.sum() <= (2 * self.usual_error) ** 2 * energies.sum()
        return len(errors) > len(self.wrong_rows) and bool(is_usual)

    def samples(self) -> tuple[Floats, Floats]:
        """Ours and theirs, of the rows that both have."""
        count = len(self._by_row[0])
        ours, theirs = (sample_of(first_rows(each, count)) for each in (self.ours, self.theirs))
        return ours, theirs

    def inversions(self, ours: Floats, theirs: Floats) -> int:
        """How many of our values lie below one that is smaller in the reference.

        Rounding never changes the order of values that share a scale, however coarse it is. So
        this count shows a change that is far smaller than the rounding itself.
        """
        kind = self.ours.storage
        group = kind.layout.group if isinstance(kind, BlockType) else FLOAT_GROUP
        is_lattice = kind.quantised and not isinstance(kind, BlockType)
        if is_lattice or is_coarse(self.theirs) or self.ours.width % group:
            return 0
        ours, theirs = (each[:, :SAMPLE_COLUMNS].reshape(-1, group) for each in (ours, theirs))
        order = np.argsort(theirs, axis=1)
        our_steps = np.diff(np.take_along_axis(ours, order, axis=1))
        their_steps = np.diff(np.take_along_axis(theirs, order, axis=1))
        return int(np.count_nonzero((our_steps < 0) & (their_steps > NEAR_TIE * size(theirs))))


def first_rows(tensor: Tensor, count: int) -> Tensor:
    if count == tensor.source.count:
        return tensor
    window = Window(tensor.source, 0, count, slice(None))
    return replace(tensor, shape=(count, tensor.width), source=window)
