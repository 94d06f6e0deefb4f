"""LLVM's vectors with Python's operators, so that a kernel reads as the loop that it emits."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir

Element: TypeAlias = Any  # an LLVM scalar type
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
Operand: TypeAlias = "Value | float | Sequence[int]"


def size_of(element: Element) -> int:
    if element == F32:
        return 4
    if element == F16:
        return 2
    return int(element.width) // 8


def _operator(
    integer: str, floating: str = "", *, swapped: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def operate(self: "Value", other: Operand) -> "Value":
        left, right = self.aligned(other)[:: -1 if swapped else 1]
        return Value(
            self.builder,
            getattr(self.builder, floating if self.is_float else integer)(left.raw, right.raw),
        )

    return operate


def _comparison(symbol: str) -> Callable[["Value", Operand], "Value"]:
    def compare(self: "Value", other: Operand) -> "Value":
        method = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, method(symbol, *(side.raw for side in self.aligned(other))))

    return compare


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector.

    Addresses are 64-bit integers. A scalar beside a vector fills its lanes.
    """

    builder: Any
    raw: Any

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __rsub__ = _operator("sub", "fsub", swapped=True)
    __truediv__ = _operator("", "fdiv")
    __rtruediv__ = _operator("", "fdiv", swapped=True)
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")
    __le__ = _comparison("<=")
    __ge__ = _comparison(">=")

    def __invert__(self) -> "Value":
        return self._new(self.builder.not_(self.raw))

    def __bool__(self) -> NoReturn:
        raise TypeError("a value is known only when the kernel runs: use `when` or `select`")

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return int(getattr(self.raw.type, "count", 0))

    @property
    def element(self) -> Element:
        return self.raw.type.element if self.lanes else self.raw.type

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32)

    def _new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def like(self, other: Operand) -> "Value":
        """A number, or one number for each lane, as a constant of this type."""
        if isinstance(other, Value):
            return other
        convert = float if self.is_float else int
        if not self.lanes and isinstance(other, int | float):
            return self._new(self.element(convert(other)))
        numbers = [other] * self.lanes if isinstance(other, int | float) else other
        return self._new(self.raw.type([convert(number) for number in numbers]))

    def aligned(self, other: Operand) -> tuple["Value", "Value"]:
        other = self.like(other)
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes or not lanes:
            return self
        return self._new(
            self.builder.insert_element(ir.VectorType(self.element, 1)(None), self.raw, I32(0))
        ).pick([0] * lanes)

    def lane(self, index: int) -> "Value":
        return self._new(self.builder.extract_element(self.raw, I32(index)))

    def pick(self, lanes: Iterable[int], then: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `then`, or followed by zeros."""
        chosen = [int(lane) for lane in lanes]
        second = self.raw.type(None) if then is None else then.raw
        return self._new(
            self.builder.shuffle_vector(self.raw, second, ir.VectorType(I32, len(chosen))(chosen))
        )

    def padded(self, lanes: int) -> "Value":
        return self.pick(min(lane, self.lanes) for lane in range(lanes))

    def split(self, lanes: int) -> list["Value"]:
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def view(self, element: Element) -> "Value":
        """The same bits as another element type."""
        lanes = self.lanes * size_of(self.element) // size_of(element)
        return self._new(
            self.builder.bitcast(self.raw, ir.VectorType(element, lanes) if lanes else element)
        )

    def to(self, element: Element, *, signed: bool = True) -> "Value":
        """The same numbers as another element type."""
        if element == self.element:
            return self
        wider = size_of(element) > size_of(self.element)
        extension = "sext" if signed else "zext"
        conversions = {
            (True, True): "fpext" if wider else "fptrunc",
            (True, False): "fptosi",
            (False, True): "sitofp",
            (False, False): extension if wider else "trunc",
        }
        convert = getattr(self.builder, conversions[self.is_float, element in (F16, F32)])
        return self._new(
            convert(self.raw, ir.VectorType(element, self.lanes) if self.lanes else element)
        )

    def select(self, chosen: "Value", otherwise: Operand) -> "Value":
        return self._new(
            self.builder.select(self.raw, *(side.raw for side in chosen.aligned(otherwise)))
        )

    def at_most(self, limit: Operand) -> "Value":
        """NaN stays, here and in `at_least`."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: Operand) -> "Value":
        return (self < limit).select(self.like(limit), self)

    def call(self, name: str, *others: "Value", returns: Any = None) -> "Value":
        """An LLVM intrinsic of this value and others. By default it returns this type."""
        arguments = [value.raw for value in (self, *others)]
        kind = ir.FunctionType(returns or self.raw.type, [argument.type for argument in arguments])
        return self._new(self.builder.call(declared(self, name, kind), arguments))

    def apply(self, function: str, *others: Operand) -> "Value":
        """One of LLVM's elementwise functions, such as fabs, rint, umax or fmuladd."""
        kind = f"{'f' if self.is_float else 'i'}{8 * size_of(self.element)}"
        suffix = f"v{self.lanes}{kind}" if self.lanes else kind
        return self.call(f"llvm.{function}.{suffix}", *(self.aligned(other)[1] for other in others))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """One scalar from a power of two of lanes."""
        if self.lanes == 1:
            return self.lane(0)
        return combine(*self.split(self.lanes // 2)).fold(combine)

    def sum(self) -> "Value":
        return self.fold(Value.__add__)

    def pointer(self, kind: Any) -> Any:
        return self.builder.inttoptr(self.raw, kind.as_pointer())

    def load(self, element: Element, lanes: int = 0) -> "Value":
        return self._new(
            self.builder.load(
                self.pointer(ir.VectorType(element, lanes) if lanes else element), align=1
            )
        )

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self.pointer(value.raw.type), align=1)

    def prefetch(self, level: int = 2) -> None:
        """Into that cache.

        It is a hint, which never faults, so it may point past the end of a mapping.
        """
        read, locality, data = (self._new(I32(flag)) for flag in (0, 4 - level, 1))
        self._new(self.pointer(I8)).call(
            "llvm.prefetch.p0", read, locality, data, returns=ir.VoidType()
        )


def declared(beside: Value, name: str, kind: Any) -> Any:
    module = beside.builder.module
    return module.globals.get(name) or ir.Function(module, kind, name)


def _on_stack(beside: Value, kind: Any) -> Any:
    """It is reserved in the function's first block, so that a loop does not reserve it again and
    again.
    """
    with beside.builder.goto_entry_block():
        return beside.builder.alloca(kind)


def table_of(values: Sequence[Value]) -> Value:
    """The address of these integers, which lie on the stack."""
    builder = values[0].builder
    table = Value(
        builder, builder.ptrtoint(_on_stack(values[0], ir.ArrayType(I64, len(values))), I64)
    )
    for index, value in enumerate(values):
        (table + 8 * index).store(value)
    return table


def stack_memory(beside: Value, size: int) -> Value:
    """The address of so many bytes, which start on a cache line."""
    memory = _on_stack(beside, ir.ArrayType(I8, size))
    memory.align = 64
    return Value(beside.builder, beside.builder.ptrtoint(memory, I64))


def opaque(number: Value) -> Value:
    """The same, but LLVM keeps it in a register, and no longer knows where it came from."""
    kind = ir.FunctionType(I64, [I64])
    return Value(number.builder, number.builder.asm(kind, "", "=r,0", [number.raw], False))


class Variable:
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = _on_stack(initial, initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)

    def add_product(self, left: Value, right: Value) -> None:
        self.value = left.apply("fmuladd", right, self.value)


def zeros(beside: Value, element: Element, lanes: int) -> Value:
    return Value(beside.builder, (ir.VectorType(element, lanes) if lanes else element)(None))


def constant_bytes(beside: Value, name: str, data: bytes) -> Value:
    """The address of a table that is compiled into the kernel."""
    module = beside.builder.module
    kind = ir.ArrayType(I8, len(data))
    table = module.globals.get(name)
    if table is None:
        table = ir.GlobalVariable(module, kind, name)
        table.linkage = "internal"
        table.global_constant = True
        table.initializer = kind(bytearray(data))
    return Value(beside.builder, beside.builder.ptrtoint(table, I64))


def join(parts: Sequence[Value]) -> Value:
    """One vector from scalars or vectors."""
    if len(parts) == 1:
        return parts[0].splat(1)
    left = join(parts[: len(parts) // 2])
    right = join(parts[len(parts) // 2 :])
    size = max(left.lanes, right.lanes)
    return left.padded(size).pick(
        [*range(left.lanes), *range(size, size + right.lanes)], right.padded(size)
    )


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A square matrix turned about its diagonal: a perfect shuffle of its halves, log2(n) times."""
    size = len(rows)
    result = list(rows)
    riffle = [lane // 2 + lane % 2 * size for lane in range(2 * size)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(result[: size // 2], result[size // 2 :])
        result = [
            upper.pick(riffle[half : half + size], lower)
            for upper, lower in pairs
            for half in (0, size)
        ]
    return result
