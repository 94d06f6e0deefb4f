"""Memory as a kernel sees it: vectors, matrices and records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NewType, TypeVar

from .control import sweep
from .isa import InstructionSet
from .vectors import F32, I64, Value, Variable, zeros

# An argument that is a float32, where a plain `Value` is an integer.
Float = NewType("Float", Value)
Record = TypeVar("Record", bound=tuple[Any, ...])


class Arguments:
    """The base of a dataclass of a kernel's arguments. A caller gives its fields as a tuple."""


@dataclass(frozen=True)
class Lanes:
    """An index of consecutive elements, which are read or written as one vector."""

    start: Value
    count: int

    def __add__(self, offset: Value | int) -> "Lanes":
        return Lanes(self.start + offset, self.count)

    def numbers(self) -> Value:
        """The index of each lane, as a float."""
        first = self.start.to(F32).splat(self.count)
        return first + range(self.count)


Index = Lanes | Value | int


def across(isa: InstructionSet, count: Value, vectors: int = 1) -> Iterator[Lanes]:
    """A loop over `count` elements: some whole vectors at a time, and what is left one by one."""
    for start, size in sweep(count, dict.fromkeys((vectors * isa.lanes, isa.lanes, 1))):
        yield Lanes(start, size)


@dataclass(frozen=True)
class Vector:
    """Of float32."""

    address: Value
    length: Value

    def __getitem__(self, index: Index) -> Value:
        if isinstance(index, Lanes):
            return (self.address + index.start * 4).load(F32, index.count)
        return (self.address + index * 4).load(F32)

    def __setitem__(self, index: Index, value: Value | float) -> None:
        start, lanes = (index.start, index.count) if isinstance(index, Lanes) else (index, 0)
        (self.address + start * 4).store(zeros(self.address, F32, 0).like(value).splat(lanes))

    def part(self, start: Value | int, length: Value) -> "Vector":
        return Vector(self.address + start * 4, length)

    def between(self, start: Value, stop: Value) -> "Vector":
        """Whatever it has of that range."""
        start = start.at_least(0).at_most(self.length)
        return self.part(start, stop.at_least(start).at_most(self.length) - start)

    def fill(self, isa: InstructionSet, value: float) -> None:
        for n in across(isa, self.length):
            self[n] = value

    def copy_from(self, isa: InstructionSet, source: "Vector") -> None:
        for n in across(isa, self.length):
            self[n] = source[n]


@dataclass(frozen=True)
class Matrix:
    """Of float32, row after row."""

    address: Value
    rows: Value
    width: Value

    @property
    def stride(self) -> Value:
        return self.width * 4

    @property
    def end(self) -> Value:
        return self.address + self.rows * self.stride

    def row(self, number: Value | int) -> Vector:
        return Vector(self.address + self.stride * number, self.width)

    def __getitem__(self, place: tuple[Value, Index]) -> Value:
        return self.row(place[0])[place[1]]

    def __setitem__(self, place: tuple[Value, Index], value: Value | float) -> None:
        self.row(place[0])[place[1]] = value


@dataclass(frozen=True)
class Integers:
    """Of int64."""

    address: Value
    length: Value

    def __getitem__(self, index: Value | int) -> Value:
        return (self.address + index * 8).load(I64)


def record(kind: type[Record], table: Value, index: Value | int = 0) -> Record:
    """One of a table of named tuples of int64."""
    make: Any = kind
    count = len(make._fields)
    found: Record = make(
        *((table + (index * count + field) * 8).load(I64) for field in range(count))
    )
    return found


def summed(isa: InstructionSet, count: Value, term: Callable[[Lanes], Value]) -> Value:
    total = Variable(zeros(count, F32, isa.lanes))
    for n in across(isa, count):
        total.value += term(n).padded(isa.lanes)
    return total.value.sum()


def dot(isa: InstructionSet, a: Vector, b: Vector) -> Value:
    return summed(isa, a.length, lambda n: a[n] * b[n])


def peak(isa: InstructionSet, values: Vector, least: Value) -> Value:
    """The largest of them all, and of `least`. NaN is passed over."""
    largest = Variable(least.splat(isa.lanes))
    for n in across(isa, values.length):
        largest.value = largest.value.at_least(
            values[n].pick(lane % n.count for lane in range(isa.lanes))
        )
    return largest.value.fold(Value.at_least)
