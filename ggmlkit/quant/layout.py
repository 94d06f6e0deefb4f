"""A quantised block, described as data: which bits of which bytes hold which number.

The NumPy codec below and the vector kernels are both driven by these descriptions.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codebook import Codebook

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


def as_brain_float(x: Array) -> Array:
    """Rounded to the eight digits of a bfloat16, by arithmetic that a kernel can trace."""
    spread = x * 65537.0
    rounded: Array = spread - (spread - x)
    return rounded


class Blocks(NamedTuple):
    """Unpacked blocks.

    Every array has the axes (block, group, weight), with length 1 where it is shared.
    """

    codes: Array
    d: Array  # the block's scale
    m: Array | None = None  # the block's minimum; with `mins`, their unit
    scales: Array | None = None  # each group's multiple of d
    mins: Array | None = None  # each group's multiple of -m

    def values(self) -> Array:
        scaled: Array = self.codes * (self.d if self.scales is None else self.d * self.scales)
        if self.m is not None:
            scaled = scaled + self.m if self.mins is None else scaled - self.m * self.mins
        return scaled


@dataclass(frozen=True)
class Bits:
    """`width` bits of some numbers, from their bit `low` upward."""

    area: str
    width: int
    # A number's index -> its byte in the area, its shift in the byte.
    place: Callable[[Any], tuple[Any, Any]]
    low: int = 0
    only: slice = field(default_factory=lambda: slice(None))  # the numbers that keep bits here
    _located: dict[int, tuple[Array, Array, Array]] = field(
        default_factory=dict, repr=False, compare=False
    )

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1

    def locate(self, count: int) -> tuple[Array, Array, Array]:
        """The index, byte and shift of each number that keeps bits here."""
        if count not in self._located:  # decoding asks for every token's embedding
            index = np.arange(count)[self.only]
            byte, shift = np.broadcast_arrays(*self.place(index))
            self._located[count] = index, byte.copy(), shift.astype(np.uint8)
        return self._located[count]

    def by_shift(self, count: int) -> Iterator[tuple[Array, Array, int]]:
        """The same in batches of one shift, within which no two numbers share a byte."""
        index, byte, shifts = self.locate(count)
        for shift in sorted(set(shifts.tolist())):
            yield index[shifts == shift], byte[shifts == shift], shift


class Piece(NamedTuple):
    """Some bits of one number."""

    bit: int  # where they start in the block
    mask: int
    low: int  # where they belong in the number


class Field(NamedTuple):
    """Small integers, stored with `bias` added.

    Eight bits are whole bytes in order. They are in two's complement, unless they are unsigned.
    """

    parts: tuple[Bits, ...]
    bias: int = 0
    is_unsigned: bool = False

    @property
    def least(self) -> int:
        return -128 if self.width == 8 and not self.is_unsigned else -self.bias

    @property
    def width(self) -> int:
        return max(bits.low + bits.width for bits in self.parts)


@dataclass(frozen=True, eq=False)
class Layout:
    span: ClassVar[int] = 1  # the weights whose codes depend on each other
    scale_step: ClassVar[int] = 1

    block: int  # weights per block
    group: int  # weights that share a scale
    # Sizes in bytes, in stored order; "d" and "m" are floats, or a byte of exponent.
    areas: Mapping[str, int]
    codes: Field
    scales: Field | None = None
    mins: Field | None = None
    codebook: Codebook | None = (
        None  # the stored codes are indices into it. `Blocks` holds its values
    )
    has_brain_floats: bool = False  # where "d" and "m" have two bytes

    @cached_property
    def size(self) -> int:
        return sum(self.areas.values())

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = list(self.areas.values())
        return {area: sum(sizes[:index]) for index, area in enumerate(self.areas)}

    @cached_property
    def fields(self) -> dict[str, tuple[Field, int]]:
        """Each integer field under its name in `Blocks`, with its count per block."""
        groups = self.block // self.group
        counts = {"codes": self.block, "scales": groups, "mins": groups}
        return {
            name: (getattr(self, name), count)
            for name, count in counts.items()
            if getattr(self, name)
        }

    @cached_property
    def floats(self) -> dict[str, str]:
        """The dtype that holds the values of "d", and of "m" if there is one."""
        return {
            area: "<f2" if self.areas[area] == 2 else "<f4"
            for area in ("d", "m")
            if area in self.areas
        }

    @property
    def has_exponents(self) -> bool:
        """Whether d is a power of two: 2^(byte - 128)."""
        return self.areas["d"] == 1

    def area(self, blocks: Bytes, name: str) -> Bytes:
        return blocks[..., self.offsets[name] : self.offsets[name] + self.areas[name]]

    def _numbers(self, raw: Bytes, spec: Field, count: int) -> Bytes:
        if spec.parts[0].width == 8:
            return self.area(raw, spec.parts[0].area)
        numbers = np.zeros((len(raw), count), np.uint8)
        for bits in spec.parts:
            _, byte, shift = bits.locate(count)
            numbers[:, bits.only] |= (
                self.area(raw, bits.area).take(byte, 1) >> shift & bits.mask
            ) << bits.low
        return numbers

    def unpack(self, data: Bytes) -> Blocks:
        raw = data.reshape(-1, self.size)
        found: dict[str, Array] = {}
        for name, dtype in self.floats.items():
            stored = self.area(raw, name)
            if self.has_exponents:
                values = np.ldexp(1.0, stored.astype(np.int32) - 128)
            elif self.has_brain_floats:
                values = (stored.view("<u2").astype(np.uint32) << 16).view(np.float32)
            else:
                values = stored.view(dtype)
            found[name] = values.astype(np.float32).reshape(-1, 1, 1)
        for name, (spec, count) in self.fields.items():
            numbers = self._numbers(raw, spec, count)
            groups = self.block // self.group
            numbers = numbers.reshape(len(raw), groups, count // groups)
            is_wide = spec.is_unsigned and spec.width == 8
            found[name] = numbers if is_wide else (numbers - spec.bias).view(np.int8)
        if self.codebook:
            found["codes"] = np.array(self.codebook.values, np.int8).take(found["codes"])
        return Blocks(**found)

    def with_indices(self, blocks: Blocks) -> Blocks:
        if self.codebook:
            return blocks._replace(codes=self.codebook.index(blocks.codes * 1.0))
        return blocks

    def pieces(self, field: Field, group: int) -> list[Piece]:
        """Where a group's scale or min lies, low bits first."""
        groups = range(self.block // self.group)
        places = ((bits, *bits.place(group)) for bits in field.parts if group in groups[bits.only])
        return [
            Piece(8 * (self.offsets[bits.area] + byte) + shift, bits.mask, bits.low)
            for bits, byte, shift in places
        ]

    def as_stored(self, scale: Array) -> Array:
        if self.has_brain_floats:
            return as_brain_float(scale)
        return scale.astype(np.dtype(self.floats["d"]).type).astype(np.float32)

    def nearest(self, x: Array, w: Array | None = None) -> Array:
        if self.codebook:
            return self.codebook.nearest(x)
        greatest = self.codes.least + (1 << self.codes.width) - 1
        least = max(self.codes.least, -127)
        codes: Array = np.minimum(np.maximum(np.rint(x), least), greatest)
        return codes

    def nearest_scales(self, x: Array) -> Array:
        assert self.scales
        least = self.scales.least
        return np.clip(np.rint(x), least, least + (1 << self.scales.width) - 1)

    def pack(self, blocks: Blocks) -> Bytes:
        blocks = self.with_indices(blocks)
        raw = np.zeros((len(blocks.codes), self.size), np.uint8)
        for name, dtype in self.floats.items():
            values = getattr(blocks, name).reshape(-1, 1)
            if self.has_exponents:
                self.area(raw, name)[:] = np.frexp(values.astype(dtype))[1] + 127
            elif self.has_brain_floats:
                self.area(raw, name)[:] = as_brain_float(values.astype("<f4")).view(np.uint8)[:, 2:]
            else:
                self.area(raw, name)[:] = values.astype(dtype).view(np.uint8)
        for name, (spec, count) in self.fields.items():
            whole = getattr(blocks, name).astype(np.uint8 if spec.is_unsigned else np.int8)
            numbers = whole.view(np.uint8).reshape(-1, count) + spec.bias
            for bits in spec.parts:
                for index, byte, shift in bits.by_shift(count):
                    self.area(raw, bits.area)[:, byte] |= (
                        numbers[:, index] >> bits.low & bits.mask
                    ) << shift
        return raw
