"""A model's table of weights, and whether some tensors are the ones that it lists."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from ..checkpoint import Tensor
from ..errors import listing
from .weights import Shape, Weight

MOST_COMPARED = 4
ONE_LETTER_OFF = 0.9  # how alike two names are, as difflib measures it


class Misspelt(str):
    """The cause for refusing a model that is damaged, and not of another kind."""


class Table(dict[str, Weight]):
    """One row for each tensor, by its whole name."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        super().__init__((row.name, row) for weight in weights for row in weight.tensors())

    def shapes(self) -> dict[str, Shape]:
        return {name: row.shape for name, row in self.items()}

    def missing(self, tensors: Mapping[str, Tensor]) -> list[Weight]:
        return [row for name, row in self.items() if name not in tensors and not row.optional]

    def extras(self, tensors: Mapping[str, Tensor]) -> str | None:
        """In words. A tensor that we do not know means a term that we do not compute."""
        extra = [tensor.source_name or name for name, tensor in tensors.items() if name not in self]
        if not extra:
            return None
        missing = self.missing(tensors)[:MOST_COMPARED]
        wanted = [spelling for row in missing for spelling in (row.name, row.hf) if spelling]
        for name in extra[:MOST_COMPARED]:
            as_long = [spelling for spelling in wanted if len(spelling) == len(name)]
            for meant in get_close_matches(name, as_long, 1, ONE_LETTER_OFF):
                return Misspelt(f"it lacks {meant}, and has {name}")
        return f"it has tensors that the architecture lacks: {listing(extra)}"

    def fault(self, tensors: Mapping[str, Tensor]) -> str | None:
        """What is missing or misshapen, in words."""
        missing = [row.name for row in self.missing(tensors)]
        return f"it lacks {listing(missing)}" if missing else self.mismatch(tensors)

    def mismatch(self, tensors: Mapping[str, Tensor], *, as_hf: bool = False) -> str | None:
        """The first tensor that has the wrong shape or holds no weights, in words."""
        for name, row in self.items():
            if name not in tensors:
                continue
            tensor = tensors[name]
            label = tensor.source_name or name
            shape = row.folder_shape if as_hf else row.shape
            if tensor.shape != shape:
                return f"{label} has shape {list(tensor.shape)}, not {list(shape)}"
            if not tensor.storage.is_float:
                return f"{label} holds {tensor.type} values, not weights"
        return None
