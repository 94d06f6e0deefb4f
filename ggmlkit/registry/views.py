"""Lazy, reversible changes of a tensor's arrangement, by which one file's form of a weight becomes another's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..quant import F32, Array, Bytes
from .sources import Computed, Reordered, Source
from .tensor import Tensor


class View(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]
    transposes: bool = False


def regrouped(outer: int, inner: int, run: int = 1) -> View:
    """Rows numbered [..., outer, inner, run] become [..., inner, outer, run]. Quantised rows stay as they are."""
    return View(partial(_regroup, (outer, inner, run)), partial(_regroup, (inner, outer, run)))


def _regroup(grid: tuple[int, int, int], tensor: Tensor) -> Tensor:
    order = np.arange(tensor.shape[0]).reshape(-1, *grid).swapaxes(1, 2).ravel()
    if len(tensor.shape) == 1:  # a bias, which is one row
        return replace(tensor, storage=F32, source=Computed(1, lambda *_: F32.encode(tensor.rows(0, 1)[:, order])))
    return _with_rows(tensor, order)


def _with_rows(tensor: Tensor, order: Array) -> Tensor:
    source = tensor.source
    if isinstance(source, Reordered):
        order, source = source.order[order], source.original
    unchanged = np.array_equal(order, np.arange(len(order)))
    return replace(tensor, source=source if unchanged else Reordered(source, order, len(order)))


@dataclass(eq=False)
class _Columns(Source):
    """A matrix's columns as rows. Those of a quantised one are decoded."""

    matrix: Tensor
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        storage = self.matrix.storage
        first, last = start // storage.block, -(-stop // storage.block)
        blocks = self.matrix.raw(0, self.matrix.shape[0])[:, first * storage.size : last * storage.size]
        if storage.quantised:
            skipped = first * storage.block
            return F32.encode(storage.decode(np.ascontiguousarray(blocks))[:, start - skipped : stop - skipped].T)
        return np.ascontiguousarray(blocks.view(f"<u{storage.size}").T).view(np.uint8)


def _transpose(tensor: Tensor) -> Tensor:
    if isinstance(tensor.source, _Columns):
        return tensor.source.matrix
    storage = F32 if tensor.storage.quantised else tensor.storage
    return Tensor(tensor.shape[::-1], storage, _Columns(tensor, tensor.width), tensor.source_name)


@dataclass(eq=False)
class _Shifted(Source):
    original: Tensor
    amount: float
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        return F32.encode(self.original.rows(start, stop) + self.amount)


def _shift(amount: float, tensor: Tensor) -> Tensor:
    if isinstance(tensor.source, _Shifted) and tensor.source.amount == -amount:
        return tensor.source.original
    return Tensor(tensor.shape, F32, _Shifted(tensor, amount, tensor.source.count), tensor.source_name)


TRANSPOSED = View(_transpose, _transpose, transposes=True)
PLUS_ONE = View(partial(_shift, 1.0), partial(_shift, -1.0))
