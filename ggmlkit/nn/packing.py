"""Where a folder's tensors are not one to one with ours: a matrix for each expert, or two matrices
as one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

from ..checkpoint import Tensor
from ..checkpoint.stacks import fused, reshaped, rows_of
from .weights import Shape

Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class Packing:
    """One way in which a folder may hold some tensors.

    Of several ways, the first that suits them is written.
    """

    ours: tuple[str, ...]  # whole names
    theirs: Mapping[str, Shape]
    unpack: Callable[[Tensors], Tensors]  # from theirs to ours, in those orders
    pack: Callable[[Tensors], Tensors] | None = None  # None for a way that is only read
    quantised: bool = False  # ours are blocks, and theirs the bytes of those
    transposes: bool = False  # theirs are [..., in, out]
    is_of_mlx: bool = False  # it is written for mlx-lm, and for no other

    def only_read(self) -> "Packing":
        return replace(self, pack=None)

    def under(self, ours: str, hf: str) -> "Packing":
        theirs = {hf + name: shape for name, shape in self.theirs.items()}
        return replace(self, ours=tuple(ours + name for name in self.ours), theirs=theirs)


def _split(shapes: Mapping[str, Shape], whole: Tensors) -> Tensors:
    bounds = accumulate((shape[0] for shape in shapes.values()), initial=0)
    return [rows_of(whole[0], range(*bound)) for bound in pairwise(bounds)]


def _joined(parts: Tensors) -> Tensors:
    return [fused(parts)]


def joining(ours: str, theirs: Mapping[str, Shape]) -> Packing:
    """One matrix of ours has the rows of several of theirs."""
    return Packing((ours,), theirs, _joined, partial(_split, theirs))


def splitting(theirs: str, ours: Mapping[str, Shape]) -> Packing:
    """One matrix of theirs has the rows of several of ours."""
    rows = sum(shape[0] for shape in ours.values())
    width = next(iter(ours.values()))[1]
    return Packing(tuple(ours), {theirs: (rows, width)}, partial(_split, ours), _joined)


def splitting_vector(theirs: str, ours: Mapping[str, int]) -> Packing:
    """The same for a bias."""
    rows = splitting(theirs, {name: (length, 1) for name, length in ours.items()})

    def as_columns(vectors: Tensors) -> Tensors:
        return [reshaped(vector, (vector.size, 1)) for vector in vectors]

    def as_vectors(columns: Tensors) -> Tensors:
        return [reshaped(column, (column.size,)) for column in columns]

    return Packing(
        rows.ours,
        {theirs: (sum(ours.values()),)},
        lambda whole: as_vectors(rows.unpack(as_columns(whole))),
        lambda parts: as_vectors(_joined(as_columns(parts))),
    )
