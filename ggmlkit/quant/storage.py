"""The kinds of storage type. Each is two sizes and two functions, over rows of weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..errors import UnsupportedError
from .digits import Digits
from .float8 import Float8Rows
from .lattices import Lattice
from .layout import Array, Blocks, Bytes, Floats, Layout
from .search import by_size

LOOKED_UP = 1 << 16  # bytes at a time
__all__ = ["Array", "BlockType", "Bytes", "CodedType", "Floats", "StorageType"]


@dataclass(frozen=True, eq=False)
class StorageType:
    name: str
    block: int  # weights per block
    size: int  # bytes per block
    variant: str = ""  # tells an older layout from today's of the same name

    @property
    def bits(self) -> float:
        return 8 * self.size / self.block

    @property
    def quantised(self) -> bool:
        return self.block > 1

    @property
    def is_float(self) -> bool:
        """Whether values are weights, as opposed to integers or flags."""
        return True

    @property
    def original(self) -> "StorageType":
        """The type of the tensor that a computed one stands for. Otherwise, itself."""
        return self

    def bytes_for(self, weights: int) -> int:
        return weights // self.block * self.size

    def decode(self, rows: Bytes) -> Array:
        """[rows, bytes] -> [rows, weights]: float32, unless the type is an integer, bool or
        float64.
        """
        raise UnsupportedError(
            f"ggmlkit lists and copies {self.name} tensors, but cannot decode them. "
            "Save them as floats first."
        )

    def encode(self, rows: Array) -> Bytes:
        raise UnsupportedError(
            f"ggmlkit reads {self.name} but cannot write it. Choose another type."
        )

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, kw_only=True)
class NumPyType(StorageType):
    dtype: np.dtype[np.generic]

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def decode(self, rows: Bytes) -> Array:
        values = rows.view(self.dtype)
        return values.astype(np.float32) if self.dtype == np.float16 else values

    def encode(self, rows: Array) -> Bytes:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.ascontiguousarray(rows, self.dtype).view(np.uint8)


class BrainFloat(StorageType):
    """The upper half of a float32."""

    def decode(self, rows: Bytes) -> Floats:
        return (rows.view("<u2").astype(np.uint32) << 16).view(np.float32)

    def encode(self, rows: Array) -> Bytes:
        bits = np.ascontiguousarray(rows, np.float32).view(np.uint32)
        to_even = bits + 0x7FFF + (bits >> 16 & 1)
        return (
            (np.where(np.isnan(rows), bits | 0x400000, to_even) >> 16).astype("<u2").view(np.uint8)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ByteFloat(StorageType):
    """The two float8 types.

    With 5 exponent bits it has infinities; with 4, one NaN and no infinity.
    """

    exponent_bits: int

    @cached_property
    def values(self) -> Floats:
        fraction_bits = 7 - self.exponent_bits
        bias = 2 ** (self.exponent_bits - 1) - 1
        exponent, fraction = np.divmod(np.arange(128), 2**fraction_bits)
        values = (fraction / 2**fraction_bits + (exponent > 0)) * 2.0 ** (
            np.maximum(exponent, 1) - bias
        )
        special = [np.inf, np.nan, np.nan, np.nan] if self.exponent_bits == 5 else [np.nan]
        values[-len(special) :] = special
        return np.concatenate([values, -values], dtype=np.float32)

    def decode(self, rows: Bytes) -> Floats:
        """A part at a time, since NumPy first widens each byte to an index."""
        codes = rows.ravel()
        values = np.empty(len(codes), np.float32)
        for start in range(0, len(codes), LOOKED_UP):
            part = slice(start, start + LOOKED_UP)
            self.values.take(codes[part], out=values[part], mode="wrap")
        return values.reshape(rows.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class DecodedType(StorageType):
    """Of a tensor that is computed from others. Its rows are float32, and no file has it."""

    stored_bits: float  # for each weight, in what it is computed from
    stands_for: StorageType | None = None  # it is written in that, unless another is asked for

    @property
    def original(self) -> StorageType:
        return self.stands_for or self

    @property
    def bits(self) -> float:
        return self.stored_bits

    @property
    def quantised(self) -> bool:
        return self.stands_for is None

    def decode(self, rows: Bytes) -> Floats:
        return rows.view(np.float32)


class UnknownType(StorageType):
    """A fork's, a withdrawn one or a new one.

    Its tensors are listed, and none of their bytes is read.
    """

    def decode(self, rows: Bytes) -> Array:
        raise UnsupportedError(
            f"ggmlkit does not know the type {self.name}. Get the model in another type."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ReadOnlyType(StorageType):
    """A type that ggmlkit copies and runs, and does not make."""

    values: Callable[[Bytes], Floats]  # of blocks

    def decode(self, rows: Bytes) -> Array:
        with np.errstate(all="ignore"):
            weights = self.values(np.ascontiguousarray(rows).reshape(-1, self.size))
        return weights.reshape(len(rows), rows.shape[1] // self.size * self.block)


@dataclass(frozen=True, eq=False, kw_only=True)
class CodedType(StorageType):
    """One that ggmlkit quantises to: small whole codes, and scales that blocks of them share."""

    layout: Layout | Lattice | Digits | Float8Rows
    rule: Callable[[Array], Blocks]
    search: Callable[[Array, Array], Blocks]  # the least error, where each weight has an importance

    @property
    def quantised(self) -> bool:
        return True

    def decode(self, rows: Bytes) -> Floats:
        with np.errstate(all="ignore"):
            values = self.layout.unpack(rows).values()
        return values.reshape(len(rows), rows.shape[1] // self.size * self.block)

    def fit(self, x: Array, w: Array | None, *, is_final: bool) -> Blocks:
        """Unless it is final, error feedback will make up for what it clips."""
        if w is None:
            return self.rule(x)
        clips = isinstance(self.layout, Layout)
        return self.search(x, by_size(x, w, self.bits) if is_final and clips else w)

    def encode(
        self, rows: Array, importance: Array | None = None, *, is_final: bool = False
    ) -> Bytes:
        def groups(values: Array) -> Array:
            """Rules sweep the last axis, so it is made the slowest in memory."""
            shape = (-1, self.block // self.layout.group, self.layout.group)
            return np.asfortranarray(
                np.broadcast_to(values, rows.shape).astype(np.float32, copy=False).reshape(shape)
            )

        with np.errstate(all="ignore"):
            w = None if importance is None else groups(importance)
            packed = self.layout.pack(self.fit(groups(rows), w, is_final=is_final))
        return packed.reshape(len(rows), self.bytes_for(rows.shape[1]))


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockType(CodedType):
    """Each of its codes and scales is a field of bits."""

    layout: Layout

    def holds_codes_of(self, other: StorageType) -> bool:
        """Whether `repack` applies: the other type's codes fit ours as they are."""
        if not isinstance(other, BlockType):
            return False
        if (
            self.layout.scales
            or other.layout.scales
            or self.layout.codebook != other.layout.codebook
        ):
            return False
        return (
            other.block % self.block == 0
            and other.layout.codes.width <= self.layout.codes.width
            and other.layout.floats.keys() == self.layout.floats.keys()
        )

    def repack(self, rows: Bytes, source: "BlockType") -> Bytes:
        """Move codes from another layout to this one. Only a narrower scale can change a value."""
        # Indices move as they are.
        old, new = (replace(kind.layout, codebook=None) for kind in (source, self))
        blocks = old.unpack(rows)
        floats = {
            name: getattr(blocks, name).repeat(source.block // self.block)
            for name in self.layout.floats
        }
        with np.errstate(all="ignore"):
            packed = new.pack(Blocks(blocks.codes.reshape(-1, 1, self.block), **floats))
        return packed.reshape(
            len(rows), self.bytes_for(rows.shape[1] // source.size * source.block)
        )
