"""An adapter's changes to the parts for images and sound, under the names of the base's folder."""

from collections.abc import Iterable, Mapping
from itertools import filterfalse

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.sources import Computed
from ..quant import F32, Bytes, decoded_type
from ..translation.hf.parts import bare_name
from .changes import Change, LowRank, Offset, Replacement


def _with_product(matrix: Tensor, change: LowRank) -> Tensor:
    def rows(start: int, stop: int) -> Bytes:
        product = change.up.rows(start, stop) @ change.down.numpy()
        values = matrix.rows(start, stop) + change.scale * product
        if change.magnitudes:
            magnitudes = change.magnitudes.numpy().reshape(-1, 1)[start:stop]
            values *= magnitudes / np.linalg.norm(values, axis=1, keepdims=True)
        return F32.encode(values)

    stored = matrix.storage
    storage = decoded_type(f"{stored.name}+lora", stored.bits, F32 if stored.quantised else stored)
    return Tensor(matrix.shape, storage, Computed(matrix.shape[0], rows), matrix.source_name)


def _changed(old: Tensor, change: Change) -> Tensor | None:
    """None for a change that does not fit."""
    match change:
        case LowRank(of_columns=False) if (*change.up.shape[:-1], change.down.width) == old.shape:
            return _with_product(old, change) if len(old.shape) == 2 else None
        case Replacement() if change.values.shape == old.shape:
            return change.values
        case Offset() if change.values.shape == old.shape:
            return Tensor.of(old.numpy() + change.scale * change.values.numpy())
    return None


def _is_untrained(change: Change) -> bool:
    """Training on text alone leaves a tower's factors as they began."""
    return isinstance(change, LowRank) and not (change.magnitudes or change.up.numpy().any())


def merged_towers(
    tensors: Mapping[str, Tensor], changes: Iterable[Change]
) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors that change, and the keys of the changes that have no place."""
    names = {bare_name(name): name for name in tensors}
    changed: dict[str, Tensor] = {}
    unplaced = []
    for change in sorted(
        filterfalse(_is_untrained, changes), key=lambda each: not isinstance(each, Replacement)
    ):
        name = names.get(bare_name(change.target), "")
        new = _changed(changed.get(name, tensors[name]), change) if name else None
        if new is None:
            unplaced.append(change.key)
        else:
            changed[name] = new
    return changed, unplaced
