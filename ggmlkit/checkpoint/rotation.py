"""Matrices that are stored with a Hadamard rotation of their inputs folded in.

A file holds W D H. D flips some signs, and H is the orthogonal Hadamard matrix of each block of
columns. Both are their own inverses, so W is (W D H) H D, and W x is (W D H) (H D x).
"""

from dataclasses import dataclass

import numpy as np

from ..quant import F32, Array, Bytes, decoded_type
from .sources import Source
from .tensor import Tensor


def hadamard(rows: Array, block: int) -> Array:
    """The fast Walsh-Hadamard transform of each run of `block` values."""
    values = rows.astype(np.float32)
    half = 1
    while half < block:
        pairs = values.reshape(-1, 2, half)
        differences = pairs[:, 0] - pairs[:, 1]
        pairs[:, 0] += pairs[:, 1]
        pairs[:, 1] = differences
        half *= 2
    return values * np.float32(block**-0.5)


@dataclass(frozen=True, eq=False)
class Rotation:
    block: int
    signs: Array  # one for each input
    order: Array | None = None  # for each of our inputs, its place among the stored ones

    def of_inputs(self, x: Array) -> Array:
        if self.order is not None:
            x = x[:, np.argsort(self.order)]
        return hadamard(np.ascontiguousarray(x * self.signs), self.block)

    def undone(self, rows: Array) -> Array:
        plain: Array = hadamard(rows, self.block) * self.signs
        return plain if self.order is None else plain[:, self.order]


@dataclass(eq=False)
class Unrotated(Source):
    """The true matrix."""

    base: Tensor
    rotation: Rotation

    def __post_init__(self) -> None:
        self.count = self.base.source.count

    def rows(self, start: int, stop: int) -> Bytes:
        return F32.encode(self.rotation.undone(self.base.rows(start, stop)))

    def tensor(self) -> Tensor:
        stored = self.base.storage
        storage = decoded_type(f"{stored.name}+rotation", stored.bits, stored.original)
        size = self.base.file_bytes or self.base.nbytes
        return Tensor(self.base.shape, storage, self, self.base.source_name, size)
