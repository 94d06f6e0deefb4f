"""Where a folder's tensors are not one to one with ours: a matrix for each expert, or two matrices
as one.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..checkpoint import Tensor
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

    def under(self, ours: str, hf: str) -> "Packing":
        theirs = {hf + name: shape for name, shape in self.theirs.items()}
        return replace(self, ours=tuple(ours + name for name in self.ours), theirs=theirs)
