"""Matrices that are stored in a small type, with a factor for all their weights apart from it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..quant import F32, Bytes, Floats, decoded_type
from .sources import Joined, Reordered, Source, Window
from .tensor import Tensor
from .views import ReorderedColumns, reordered


@dataclass(eq=False)
class Scaled(Source):
    """The true matrix, or stack."""

    base: Tensor
    scale: Tensor  # one value, or one for each matrix of a stack
    input_scale: Tensor | None = None  # likewise, for runtimes that round activations
    divides: bool = False  # both are reciprocals

    def __post_init__(self) -> None:
        self.count = self.base.source.count

    def by_row(self, start: int, stop: int) -> Floats:
        """[rows, 2]: the scale, and the input's or else NaN."""
        rows = np.arange(start, stop)
        both = np.full((len(rows), 2), np.nan, np.float32)
        for column, stored in enumerate(filter(None, (self.scale, self.input_scale))):
            both[:, column] = stored.numpy().ravel()[rows * stored.size // self.count]
        with np.errstate(all="ignore"):
            return np.reciprocal(both) if self.divides else both

    def rows(self, start: int, stop: int) -> Bytes:
        return F32.encode(self.base.rows(start, stop) * self.by_row(start, stop)[:, :1])

    def tensor(self) -> Tensor:
        stored = self.base.storage
        storage = decoded_type(stored.name, stored.bits)
        return Tensor(self.base.shape, storage, self, self.base.source_name, self.base.nbytes)


class Apart(NamedTuple):
    base: Tensor  # of two dimensions
    factors: Floats  # as `Scaled.by_row` gives them


def _with_source(apart: Apart, source: Source, rows: slice | np.ndarray) -> Apart:
    base = replace(apart.base, shape=(source.count, apart.base.width), source=source)
    return Apart(base, apart.factors[rows])


def _joined(parts: list[Apart | None]) -> Apart | None:
    found = [part for part in parts if part]
    if len(found) < len(parts) or len({part.base.storage for part in found}) > 1:
        return None
    base = Tensor.join([part.base for part in found], 0)
    return Apart(base, np.concatenate([part.factors for part in found]))


def _apart(source: Source) -> Apart | None:
    match source:
        case Scaled(base=base):
            rows = replace(base, shape=(source.count, base.width))
            return Apart(rows, source.by_row(0, source.count))
        case Joined(axis=0):
            return _joined([_apart(part) for part in source.parts])
        case Reordered() if whole := _apart(source.original):
            return _with_source(whole, replace(source, original=whole.base.source), source.order)
        case Window() if source.columns == slice(None) and (whole := _apart(source.whole)):
            taken = slice(source.first, source.first + source.count * source.step, source.step)
            return _with_source(whole, replace(source, whole=whole.base.source), taken)
        case ReorderedColumns() if whole := _apart(source.original.source):
            moved = reordered(source.order, columns=True).apply(whole.base)
            return whole._replace(base=moved) if moved.storage is whole.base.storage else None
    return None


def apart(tensor: Tensor) -> tuple[Tensor, Floats] | None:
    """The stored weights in the tensor's own arrangement, and the factors of each row.

    None if it is not scaled, or if a view has torn its blocks.
    """
    found = _apart(tensor.source)
    if found is None:
        return None
    base = Tensor(tensor.shape, found.base.storage, found.base.source, tensor.source_name)
    return base, found.factors
