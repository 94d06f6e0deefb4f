"""Activations as int8, for a product with quantised weights.

A weight is scale * code + minimum, so a group's products are scale * (codes . x) + minimum *
sum(x). That sum is the group's offset. Where the minimum is only the codes' bias, a tile gets a
whole number in its place, -bias * sum(codes of x), with which its integer sums can start for
nothing.

For `tiles`, each group is              | codes | scale | offset |
For `dots`, each 256 activations are

    | first halves of the groups | second halves | 32 scales | offsets |

Both halves of a group then add up in the same lanes, so scales are applied half as often, and the
two nibbles of a byte come from one load. The eight activations that meet in a lane have a scale of
their own, which costs almost nothing and rounds them more finely.

Floats that may lose a ten-thousandth are multiplied as int16, in the form `INT16`. A group is
scaled to a length that int16 holds, so no sum of products can overflow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import lcm
from typing import NamedTuple

from ...quant.table import INT8
from ..compiler.arrays import Lanes, Matrix, Vector
from ..compiler.control import Count, ceil_div, loop
from ..compiler.isa import InstructionSet
from ..compiler.vectors import F32, I8, I16, I32, Value
from ..compiler.work import Work
from .functions import to_bf16
from .unpacking import Span, Weights

RECORD = 256
RECORD_BYTES = 448


def _halves(group: range) -> list[range]:
    return [group[: len(group) // 2], group[len(group) // 2 :]]


# The runs into which the indices of a group are dealt.
ORDERS: dict[str, Callable[[range], list[range]]] = {
    "natural": lambda group: [group],
    "halves": _halves,
    "woven": _halves,  # and the groups change places
    "even_odd": lambda group: [group[::2], group[1::2]],
}


class Addresses(NamedTuple):
    runs: list[Value]
    scales: Value
    offsets: Value


class Form(NamedTuple):
    """Products that take one input in the same form share it."""

    group: int
    order: str
    bias: int | None = None  # if the offsets are whole numbers
    code_size: int = 1  # in bytes

    def __str__(self) -> str:
        return "_".join(map(str, self))

    @property
    def code_bytes(self) -> int:
        """Of a group."""
        return self.group * self.code_size

    def place(self, number: Count) -> Count:
        """Of a group's codes and scales within a record.

        A K type's group of 16 shares its bytes with the fourth after it, so those go side by side.
        """
        if self.order != "woven":
            return number
        return number & 8 | (number & 3) << 1 | number >> 2 & 1

    def addresses(self, row: Value, number: Value) -> "Addresses":
        """Of the activations from a group on."""
        if self.order == "natural":
            codes = row + number * (self.code_bytes + 8)
            return Addresses([codes], codes + self.code_bytes, codes + self.code_bytes + 4)
        groups = RECORD // self.group
        run = RECORD // 2
        record = row + number // groups * RECORD_BYTES
        inside = number % groups
        first = record + self.place(inside) * (self.group // 2)
        return Addresses([first, first + run], first + 2 * run, record + 3 * run + inside * 4)


INT16 = Form(64, "natural", bias=0, code_size=2)
BRAIN_FLOATS = Form(32, "natural", code_size=2)  # with no scales


@dataclass(frozen=True)
class Int8:
    """The int8 arithmetic for one storage type on one instruction set."""

    group: int  # activations that share a scale
    largest: int | None  # of the codes as the processor multiplies them, or None if they are signed
    lift: int  # added to the codes, to make them unsigned or the reverse
    bias: int
    has_minimums: bool  # other than the bias
    dot_order: str  # in which `dots` take a group
    signs_apart: bool = False  # the codes are sizes, and the activations get their signs

    @classmethod
    def of(cls, isa: InstructionSet, weights: Weights) -> "Int8":
        layout = weights.layout
        group = min(32, weights.group)
        has_minimums = bool(layout and "m" in layout.areas)
        if layout and layout.codes.width < 8 and not layout.codebook:
            paired = layout.codes.parts[0].place(1)[0] == 0  # neighbours share a byte
            largest = (1 << layout.codes.width) - 1
            shares_bytes = (layout.block, layout.group) == (RECORD, 16)
            weaves = shares_bytes and isa.width > 16  # narrower vectors would only spill
            order = "even_odd" if paired else "woven" if weaves else "halves"
            return cls(group, largest, 0, layout.codes.bias, has_minimums, order)
        if isa.moves_signs and weights.magnitude < 64:
            bias = weights.magnitude
            return cls(group, 2 * bias, bias, bias, has_minimums, "halves")
        codes = layout.codes if layout else INT8
        bias = 128 * (isa.offset_bytes - codes.is_unsigned)
        lift = (bias - codes.bias) % 256
        return cls(group, 255 if isa.offset_bytes else None, lift, bias, has_minimums, "halves")

    @classmethod
    def in_dots(cls, isa: InstructionSet, weights: Weights) -> "Int8":
        """Few tokens share a code, so it pays to unpack it only halfway."""
        if isa.applies_signs and weights.has_signs_apart:
            return cls(weights.group, weights.magnitude, 0, 0, False, "halves", signs_apart=True)
        return cls.of(isa, weights)

    @staticmethod
    def suits(weights: Weights, width: int) -> bool:
        block = weights.storage.block
        return block >= 16 and 256 % block == 0 and width % 32 == 0

    @property
    def for_dots(self) -> Form:
        return Form(self.group, self.dot_order)

    @property
    def for_tiles(self) -> Form:
        return Form(self.group, "natural", None if self.has_minimums else self.bias)

    def factors(self, span: Span, weights: Weights) -> list[Value]:
        """The weights' scales and minimums, one for each group of activations."""
        groups = [start // weights.group for start in range(0, span.count, self.group)]
        return [factor.pick(groups) for factor in span.affine(self.bias)]


def span_sizes(weights: Weights) -> list[int]:
    """The weights that a kernel takes at a time: many, and then fewer at the end of a row."""
    return sorted({lcm(size, weights.storage.block) for size in (256, 64, 32)}, reverse=True)


def row_bytes(width: int, code_size: int = 1) -> int:
    """Room for any form, and no power of two."""
    return ceil_div(width, RECORD) * (RECORD_BYTES + RECORD * (code_size - 1))


def as_int16(values: Value) -> tuple[Value, Value]:
    """A group's codes, and their scale. NaN reaches the scale."""
    length = (values * values).sum().apply("sqrt")
    usable = (length > 1e-18) & (length < float("inf"))
    # The rounding of the length could take a lone value one past 32767.
    codes = (values * (32766 / length)).apply("rint").to(I32).to(I16)
    return usable.select(codes, 0), length * (1 / 32766)


def _shared_maximum(magnitudes: Value, count: int) -> Value:
    """In each lane, the largest of its run of `count` lanes."""
    for bit in range(count.bit_length() - 1):
        magnitudes = magnitudes.apply(
            "smax", magnitudes.pick(lane ^ 1 << bit for lane in range(magnitudes.lanes))
        )
    return magnitudes


def _quantise_group(form: Form, out: Addresses, values: Value) -> None:
    if form == BRAIN_FLOATS:
        out.runs[0].store(to_bf16(values))
        return
    if form == INT16:
        whole, scale = as_int16(values)
        out.runs[0].store(whole)
        out.scales.store(scale)
        return
    parts = [values.pick(run) for run in ORDERS[form.order](range(form.group))]
    sharing = form.group if len(parts) == 1 else 4  # codes of each run that share a scale
    # As integers NaN is the largest magnitude of all, so it reaches the scale and is not lost.
    magnitudes = reduce(
        lambda a, b: a.apply("smax", b), (part.apply("fabs").view(I32) for part in parts)
    )
    largest = _shared_maximum(magnitudes, sharing).view(F32)
    usable = (largest > 1e-30) & (largest < float("inf"))
    scales = largest * (1 / 127)
    codes = [usable.select((part * (127 / largest)).apply("rint"), 0) for part in parts]
    for run, part in zip(out.runs, codes):
        run.store(part.to(I32).to(I8))
    out.scales.store(scales.pick(range(0, scales.lanes, sharing)))
    total = reduce(Value.__add__, codes)
    offset = (total * scales).sum() if form.bias is None else total.to(I32).sum() * -form.bias
    out.offsets.store(offset)


def quantise_row(form: Form, out: Value, x: Vector) -> None:
    for column in loop(x.length, form.group):
        _quantise_group(
            form, form.addresses(out, column // form.group), x[Lanes(column, form.group)]
        )


def quantise(
    work: Work, form: Form, out: Matrix, x: Matrix, start: Value, width: Value, slots: Value
) -> None:
    """`slots` inputs side by side, each by itself."""
    for token in work.tokens():
        for slot in loop(slots):
            result = out.row(token).address + slot * (out.stride // slots)
            quantise_row(form, result, x.row(token).part(start + slot * width, width))
