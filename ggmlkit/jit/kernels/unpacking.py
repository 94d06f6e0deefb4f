"""From stored blocks to vector registers.

A type's layout says where each bit is; the loads follow from that.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from ...quant import BlockType, StorageType
from ...quant.layout import Bits, Field, Layout, Piece
from ..compiler.isa import InstructionSet, is_one_shift
from ..compiler.vectors import F32, I8, I16, I32, I64, Element, Value, join, size_of, zeros
from .expanding import EXPANSIONS
from .grids import Codes

FLOAT_TYPES = ("f32", "f16", "bf16")
PREFETCH_DISTANCE = 8192  # two pages, so that the walk of the page table is done in time too
LARGEST_BLOCK = 256


@dataclass(frozen=True)
class Weights:
    """How a matrix lies in memory: in whole blocks, or with each area of its blocks in a plane of
    its own.
    """

    storage: StorageType
    planar: bool = False

    def __str__(self) -> str:
        return f"{self.storage.name}_{self.storage.variant}_{'planar' * self.planar}"

    @property
    def has_kernels(self) -> bool:
        known = isinstance(self.storage, BlockType) or self.storage.name in (
            *FLOAT_TYPES,
            "f8_e4m3",
            *EXPANSIONS,
        )
        return known and self.storage.block <= LARGEST_BLOCK

    @property
    def layout(self) -> Layout | None:
        return self.storage.layout if isinstance(self.storage, BlockType) else None

    @property
    def group(self) -> int:
        """The weights that share a scale."""
        return self.layout.group if self.layout else EXPANSIONS[self.storage.name].group

    @property
    def has_signs_apart(self) -> bool:
        return not self.layout and EXPANSIONS[self.storage.name].apart is not None

    @property
    def magnitude(self) -> int:
        """That no signed code passes."""
        if not self.layout:
            return EXPANSIONS[self.storage.name].magnitude()
        return max(map(abs, self.layout.codebook.values)) if self.layout.codebook else 128


def _from_e4m3(isa: InstructionSet, data: Value) -> Value:
    """As a float16, its sign, exponent and fraction give 1/256 of its value."""
    bits = data.to(I16) << 7 & ~0x4000
    return (
        (data & 0x7F)
        .equals(0x7F)
        .select(zeros(data, F32, data.lanes) + math.nan, isa.widen(bits) * 256)
    )


def load_floats(isa: InstructionSet, name: str, address: Value, lanes: int) -> Value:
    if name == "f32":
        return address.load(F32, lanes)
    if name == "f8_e4m3":
        return _from_e4m3(isa, address.load(I8, lanes))
    bits = address.load(I16, lanes)
    return isa.widen(bits) if name == "f16" else (bits.to(I32, signed=False) << 16).view(F32)


def float_span_sizes(isa: InstructionSet, weights: Weights) -> list[int]:
    """The weights that a float kernel takes at a time: many, and then fewer at the end of a row."""
    block = weights.storage.block
    return sorted(
        {max(1, size // block) * block for size in (4 * isa.lanes, isa.lanes, 1)}, reverse=True
    )


class StoredMatrix:
    """`planes` is the address of an (address, row stride) pair for each plane."""

    def __init__(self, isa: InstructionSet, weights: Weights, planes: Value) -> None:
        self.isa = isa
        self.weights = weights
        self.storage = weights.storage
        planar = weights.planar and isinstance(self.storage, BlockType)
        self._sizes = dict(self.storage.layout.areas) if planar else {"": self.storage.size}  # type: ignore[attr-defined]
        self._planes = {
            name: ((planes + 16 * n).load(I64), (planes + 16 * n + 8).load(I64))
            for n, name in enumerate(self._sizes)
        }

    def span(self, row: Value, column: Value, count: int) -> "Span":
        block = column // self.storage.block
        starts = {
            name: address + row * stride + block * self._sizes[name]
            for name, (address, stride) in self._planes.items()
        }
        kind = ExpandedSpan if self.storage.name in EXPANSIONS else Span
        return kind(self.isa, self.storage, starts, self._sizes, count)


@dataclass
class Span:
    """`count` consecutive weights, in whole blocks. No load reaches outside their bytes."""

    isa: InstructionSet
    storage: StorageType
    starts: dict[str, Value]  # of each plane
    strides: dict[str, int]  # from block to block in each plane
    count: int

    def __post_init__(self) -> None:
        self.blocks = self.count // self.storage.block
        if isinstance(self.storage, BlockType):
            self.layout = self.storage.layout

    def prefetch(self) -> None:
        for plane, start in self.starts.items():
            ahead = PREFETCH_DISTANCE * self.strides[plane] // self.storage.size
            for offset in range(0, self.blocks * self.strides[plane], 64):
                (start + ahead + offset).prefetch()

    def _place(self, area: str) -> tuple[Value, int, int]:
        """An area's plane, its offset in a block, and the stride of blocks."""
        plane = area if area in self.starts else ""
        return self.starts[plane], 0 if plane else self.layout.offsets[area], self.strides[plane]

    def _gather(
        self, start: Value, extent: int, places: Sequence[int], element: Element = I8
    ) -> Value:
        """The elements at these places, of `extent` in all, in as few loads and shuffles as their
        spread allows.
        """
        size = size_of(element)
        lanes = self.isa.width // size
        spread = max(places) - min(places) + 1
        window = 1 << (spread - 1).bit_length()
        if window <= min(lanes, extent):  # one load holds them all
            first = min(min(places), extent - window)
            return (
                (start + first * size).load(element, window).pick(place - first for place in places)
            )
        # Each place has a home: the vector that holds it, on a grid so that other gathers share the
        # load.
        homes = [min(place - place % lanes, extent - lanes) for place in places]
        if self.isa.permutes and len(set(homes)) == 2:
            low, high = sorted(set(homes))
            picks = [
                place - home + (lanes if home == high else 0) for place, home in zip(places, homes)
            ]
            return (
                (start + low * size)
                .load(element, lanes)
                .pick(picks, (start + high * size).load(element, lanes))
            )
        half = len(places) // 2
        return join(
            [self._gather(start, extent, part, element) for part in (places[:half], places[half:])]
        )

    def _bits(self, bits: Bits, per_block: int, wanted: Sequence[int]) -> Value:
        """These bits of the wanted numbers, moved to their place; zero for a number that has none
        here.
        """
        start, offset, stride = self._place(bits.area)
        holders, byte, shift = bits.locate(per_block)
        block, number = np.divmod(wanted, per_block)
        # Any entry will do for a number that is masked.
        entry = np.clip(number - holders[0], 0, len(holders) - 1)
        masks: list[int] = np.where(holders[entry] == number, bits.mask, 0).tolist()
        shifts: list[int] = shift[entry].tolist()
        places: list[int] = (block * stride + offset + byte[entry]).tolist()
        data = self._gather(start, self.blocks * stride, places)
        moves = [shift - bits.low for shift in shifts]
        if is_one_shift(moves):
            return self.isa.shift_bytes(data, moves) & [mask << bits.low for mask in masks]
        if bits.width == 1:  # testing a bit needs no shift
            is_clear = (data & [mask << n for mask, n in zip(masks, shifts)]).equals(0)
            return is_clear.select(data.like(0), 1 << bits.low)
        return (self.isa.shift_bytes(data, shifts) & masks) << bits.low

    def _field(self, field: Field, per_block: int, wanted: Sequence[int]) -> Value:
        """Numbers as they are stored, with their bias."""
        result, *more = (self._bits(bits, per_block, wanted) for bits in field.parts)
        for part in more:
            result = result | part
        return result

    def _factor(self, area: str, field: Field | None) -> Value:
        """One float for each group: the block's d or m, times the group's own multiple if it has
        one.
        """
        start, offset, stride = self._place(area)
        size = self.layout.areas[area]
        groups = self.layout.block // self.layout.group
        element = {4: F32, 2: I16, 1: I8}[size]
        if stride == size:
            values = start.load(element, self.blocks)
        elif self.isa.permutes and self.blocks > 2 and stride % size == offset % size == 0:
            places = [(offset + block * stride) // size for block in range(self.blocks)]
            values = self._gather(start, self.blocks * stride // size, places, element)
        else:
            values = join(
                [(start + offset + block * stride).load(element) for block in range(self.blocks)]
            )
        if self.layout.has_exponents:
            values = (values.to(I32, signed=False) << 23).view(F32) * 0.5
        elif self.layout.has_brain_floats:
            values = (values.to(I32, signed=False) << 16).view(F32)
        elif size == 2:
            values = self.isa.widen(values)
        values = values.pick(np.arange(self.blocks).repeat(groups))
        if field is None:
            return values
        if values.lanes == groups == 8:
            return values * (self._by_words([field]) - field.bias).to(F32)
        return values * (self._field(field, groups, range(values.lanes)) - field.bias).to(F32)

    def _by_words(self, fields: Sequence[Field]) -> Value:
        """Each field's number for each group of one block, in 32-bit lanes, as they are needed.

        Each lane takes the word that holds some bits of its number, and shifts and masks it. That
        is done once for the low bits of all the numbers, and once for the high bits of those that
        have any.
        """
        groups = self.layout.block // self.layout.group
        start = self.starts[""]
        pieces = [self.layout.pieces(field, number) for field in fields for number in range(groups)]
        numbers = zeros(start, I32, len(pieces))
        for layer in zip_longest(*pieces, fillvalue=Piece(0, 0, 0)):
            words = self._gather(start, self.layout.size // 4, [at.bit // 32 for at in layer], I32)
            numbers |= words >> [at.bit % 32 - at.low for at in layer] & [
                at.mask << at.low for at in layer
            ]
        return numbers

    def _scales_and_mins(self, scales: Field, mins: Field) -> list[Value]:
        """Both factors of a block's eight groups in one pass."""
        # d, then m.
        units = self.isa.widen((self.starts[""] + self.layout.offsets["d"]).load(I16, 2))
        return (self._by_words([scales, mins]).to(F32) * units.pick([0] * 8 + [1] * 8)).split(8)

    def codes_at(self, wanted: Sequence[int], lift: int) -> Value:
        """As they are stored, with their bias, or else a codebook's bytes. `lift` is added."""
        codes = self._field(self.layout.codes, self.layout.block, wanted)
        codebook = self.layout.codebook
        if codebook:
            return self.isa.look_up(codes, [(value + lift) % 256 for value in codebook.values])
        return codes + lift

    def codes(self, lanes: int, lift: int = 0) -> Iterator[tuple[range, Value]]:
        """The stored codes in their natural order, and which weights each vector is for."""
        for first in range(0, self.count, lanes):
            yield range(first, first + lanes), self.codes_at(range(first, first + lanes), lift)

    def affine(self, bias: int) -> tuple[Value, Value]:
        """Each group's scale and minimum, such that weight = scale * (code + bias) + minimum."""
        if self.layout.scales and self.layout.mins and self.count // self.layout.group == 8:
            scales, minimums = self._scales_and_mins(self.layout.scales, self.layout.mins)
            return scales, minimums * -1
        scales = self._factor("d", self.layout.scales)
        if "m" not in self.layout.areas:
            return scales, scales * -bias if bias else zeros(scales, F32, scales.lanes)
        minimums = self._factor("m", self.layout.mins) * (-1 if self.layout.mins else 1)
        return scales, minimums - scales * bias if bias else minimums

    def floats(self) -> Iterator[tuple[int, Value]]:
        """The weights as float32, and where each vector starts."""
        lanes = math.gcd(self.count, self.isa.lanes)
        if not isinstance(self.storage, BlockType):
            for first in range(0, self.count, lanes):
                yield (
                    first,
                    load_floats(
                        self.isa,
                        self.storage.name,
                        self.starts[""] + first * self.storage.size,
                        lanes,
                    ),
                )
            return
        scales, minimums = self.affine(0)
        for wanted, codes in self.codes(lanes):
            groups = [index // self.layout.group for index in wanted]
            if self.layout.codes.is_unsigned:
                numbers = codes.to(I32, signed=False).to(F32)
            else:
                numbers = (codes - self.layout.codes.bias).to(F32)
            yield wanted.start, numbers * scales.pick(groups) + minimums.pick(groups)


class ExpandedSpan(Span):
    """Of a type that has no layout."""

    def __post_init__(self) -> None:
        self.blocks = self.count // self.storage.block
        self._expansion = EXPANSIONS[self.storage.name]
        self._blocks = [self.starts[""] + n * self.storage.size for n in range(self.blocks)]
        self._codes = self._expansion.codes(self.isa, self._blocks)

    def codes_at(self, wanted: Sequence[int], lift: int) -> Value:
        return self._codes(wanted) + lift

    def sizes_and_signs(self) -> tuple[Codes, Codes]:
        assert self._expansion.apart
        return self._expansion.apart(self.isa, *self._blocks)

    def affine(self, bias: int) -> tuple[Value, Value]:
        scales = join([self._expansion.scales(self.isa, block) for block in self._blocks])
        return scales, scales * -bias
