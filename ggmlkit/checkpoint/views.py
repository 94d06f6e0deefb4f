"""Lazy, reversible changes of a tensor's arrangement, by which one file's form of a weight becomes
another's.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..quant import F32, Array, BlockType, Bytes
from ..quant.streams import smaller_blocks
from .sources import Computed, Reordered, Source
from .tensor import Tensor


class View(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor], Tensor]
    transposes: bool = False
    of_columns: bool = False  # it moves columns, where most move rows
    turns_matrices: bool = False  # of a stack, so that what were their inputs are their outputs


def regrouped(outer: int, inner: int, run: int = 1) -> View:
    """Rows numbered [..., outer, inner, run] become [..., inner, outer, run].

    Quantised rows stay as they are.
    """
    return View(partial(_regroup, (outer, inner, run)), partial(_regroup, (inner, outer, run)))


def _regroup(grid: tuple[int, int, int], tensor: Tensor) -> Tensor:
    return _reorder(np.arange(tensor.shape[0]).reshape(-1, *grid).swapaxes(1, 2).ravel(), tensor)


def reordered(order: Array, *, columns: bool = False) -> View:
    """Row i, or column i, is the one that was number `order[i]`."""
    reorder = _with_columns if columns else _reorder
    return View(partial(reorder, order), partial(reorder, np.argsort(order)), of_columns=columns)


def _reorder(order: Array, tensor: Tensor) -> Tensor:
    return _with_columns(order, tensor) if len(tensor.shape) == 1 else _with_rows(tensor, order)


def _in_blocks_of(tensor: Tensor, order: Array) -> Tensor | None:
    """The same values in a type whose blocks the order moves whole, if there is one."""
    storage = tensor.storage
    if _moves_whole(order, storage.block):
        return tensor
    fitting = [kind for kind in smaller_blocks(storage) if _moves_whole(order, kind.block)]
    if not (fitting and isinstance(storage, BlockType)):
        return None
    repack = partial(fitting[0].repack, source=storage)
    source = Computed(tensor.source.count, lambda start, stop: repack(tensor.raw(start, stop)))
    return replace(tensor, storage=fitting[0], source=source)


def _moves_whole(order: Array, block: int) -> bool:
    runs = order.reshape(-1, block)
    return bool((runs[:, 0] % block == 0).all() and (np.diff(runs) == 1).all())


@dataclass(eq=False)
class ReorderedColumns(Source):
    """Blocks move as they are."""

    original: Tensor
    order: Array
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        storage = self.original.storage
        blocks = self.original.raw(start, stop).view(f"V{storage.size}")
        moved: Bytes = blocks.take(self.order[:: storage.block] // storage.block, axis=1)
        return moved.view(np.uint8)


def _with_columns(order: Array, tensor: Tensor) -> Tensor:
    """A quantised tensor is decoded only if its blocks would be torn."""
    source = tensor.source
    if isinstance(source, ReorderedColumns):
        order = source.order[order]
        tensor = source.original
    if np.array_equal(order, np.arange(len(order))):
        return tensor
    movable = _in_blocks_of(tensor, order) or _map(np.asarray, np.asarray, tensor)
    return replace(movable, source=ReorderedColumns(movable, order, movable.source.count))


def _with_rows(tensor: Tensor, order: Array) -> Tensor:
    source = tensor.source
    if isinstance(source, Reordered):
        order = source.order[order]
        source = source.original
    unchanged = np.array_equal(order, np.arange(len(order)))
    return replace(tensor, source=source if unchanged else Reordered(source, order, len(order)))


@dataclass(eq=False)
class _Columns(Source):
    """A matrix's columns as rows. Those of a quantised one are decoded."""

    matrix: Tensor
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        storage = self.matrix.storage
        first = start // storage.block
        last = -(-stop // storage.block)
        blocks = self.matrix.raw(0, self.matrix.shape[0])[
            :, first * storage.size : last * storage.size
        ]
        if storage.quantised:
            skipped = first * storage.block
            return F32.encode(
                storage.decode(np.ascontiguousarray(blocks))[:, start - skipped : stop - skipped].T
            )
        return np.ascontiguousarray(blocks.view(f"<u{storage.size}").T).view(np.uint8)


def _transpose(tensor: Tensor) -> Tensor:
    if isinstance(tensor.source, _Columns):
        return tensor.source.matrix
    storage = F32 if tensor.storage.quantised else tensor.storage
    return Tensor(tensor.shape[::-1], storage, _Columns(tensor, tensor.width), tensor.source_name)


Function = Callable[[Array], Array]


@dataclass(eq=False)
class _Mapped(Source):
    original: Tensor
    function: Function
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):
            return F32.encode(self.function(self.original.rows(start, stop)))


def _map(function: Function, inverse: Function, tensor: Tensor) -> Tensor:
    if isinstance(tensor.source, _Mapped) and tensor.source.function is inverse:
        return tensor.source.original
    return Tensor(
        tensor.shape, F32, _Mapped(tensor, function, tensor.source.count), tensor.source_name
    )


def mapped(function: Function, inverse: Function) -> View:
    return View(partial(_map, function, inverse), partial(_map, inverse, function))


def chained(first: View, second: View) -> View:
    return View(
        lambda tensor: second.apply(first.apply(tensor)),
        lambda tensor: first.undo(second.undo(tensor)),
    )


TRANSPOSED = View(_transpose, _transpose, transposes=True)
PLUS_ONE = mapped(lambda x: x + 1.0, lambda x: x - 1.0)
NEGATED_EXP = mapped(lambda x: -np.exp(x), lambda x: np.log(-x))
