"""The one module that knows instruction sets. Everything else is LLVM's portable vector code."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache

from llvmlite import binding, ir

from .assembler import processor
from .vectors import F16, F32, I8, I16, I32, Value, declared, join


class ByteSum:
    """A running sum of products of bytes, four to each 32-bit lane.

    This one needs no special instruction.

    Activations are signed and never -128. Weights are from 0 to `largest`, or signed if that is
    None.
    """

    def __init__(self, initial: Value, largest: int | None) -> None:
        self._sums = initial
        self._largest = largest

    def add(self, weights: Value, x: Value) -> None:
        products = (weights.to(I16) * x.to(I16)).to(I32)
        a, b, c, d = (products.pick(range(start, x.lanes, 4)) for start in range(4))
        self._sums += (a + b) + (c + d)

    def total(self) -> Value:
        return self._sums


class _Vnni(ByteSum):
    def add(self, weights: Value, x: Value) -> None:
        if binding.llvm_version_info >= (22,):
            operands = (weights, x)
        else:
            operands = (weights.view(I32), x.view(I32))
        self._sums = self._sums.call(f"llvm.x86.avx512.vpdpbusd.{8 * x.lanes}", *operands)


class _Neon(ByteSum):
    def add(self, weights: Value, x: Value) -> None:
        self._sums = self._sums.call("llvm.aarch64.neon.sdot.v4i32.v16i8", weights, x)


class PairSum(ByteSum):
    """The same of int16, two to each lane, which only x86 does faster than floats.

    The operands come as bytes.
    """

    def add(self, weights: Value, x: Value) -> None:
        name = {32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}[x.lanes]
        pairs = weights.view(I16).call(f"llvm.x86.{name}", x.view(I16), returns=self._sums.raw.type)
        self._sums = _pinned(self._sums + pairs)


class _VnniPairs(PairSum):
    def add(self, weights: Value, x: Value) -> None:
        element = I16 if binding.llvm_version_info >= (22,) else I32
        name = f"llvm.x86.avx512.vpdpwssd.{8 * x.lanes}"
        self._sums = self._sums.call(name, weights.view(element), x.view(element))


def _pinned(value: Value) -> Value:
    """It is computed here.

    Left alone, LLVM would put all of a tile's additions after its products, and spill those.
    """
    kind = ir.FunctionType(value.raw.type, [value.raw.type])
    return Value(value.builder, value.builder.asm(kind, "", "=v,0", [value.raw], side_effect=True))


class _Avx2(ByteSum):
    """Its instruction gives pairs of products in 16 bits.

    They are widened only when one more could overflow.
    """

    _BYTE_PAIRS = "llvm.x86.avx2.pmadd.ub.sw"
    _WORD_PAIRS = "llvm.x86.avx2.pmadd.wd"
    _pairs: Value | None = None
    _count = 0

    def _with_signs_of(self, weights: Value, values: Value) -> Value:
        return values.call("llvm.x86.avx2.psign.b", weights)

    def add(self, weights: Value, x: Value) -> None:
        # The instruction wants one side unsigned, so the signs move to the other.
        if self._largest is None:
            weights, x = (self._with_signs_of(weights, side) for side in (weights, x))
        pairs = weights.call(self._BYTE_PAIRS, x, returns=ir.VectorType(I16, x.lanes // 2))
        self._pairs = _pinned(pairs if self._pairs is None else self._pairs + pairs)
        self._count += 1
        if (self._count + 1) * 2 * (self._largest or 128) * 127 >= 1 << 15:
            self.total()

    def total(self) -> Value:
        pairs = self._pairs
        if pairs is not None:
            self._sums += pairs.call(self._WORD_PAIRS, pairs.like(1), returns=self._sums.raw.type)
            self._sums = _pinned(self._sums)
        self._pairs = None
        self._count = 0
        return self._sums


class _Avx512(_Avx2):
    _BYTE_PAIRS = "llvm.x86.avx512.pmaddubs.w.512"
    _WORD_PAIRS = "llvm.x86.avx512.pmaddw.d.512"

    def _with_signs_of(self, weights: Value, values: Value) -> Value:
        return (weights < 0).select(0 - values, values)


def is_one_shift(counts: list[int]) -> bool:
    """Of bytes. x86 shifts only lanes of four, and all of them the same way."""
    words = [counts[start : start + 4] for start in range(0, len(counts), 4)]
    return all(word == word[:1] * 4 for word in words) and min(counts) * max(counts) >= 0


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: Set[str]
    width: int  # bytes in a vector
    registers: int
    byte_sum: type[ByteSum]
    offset_bytes: bool = False  # `byte_sum` takes no signed weights, so 8-bit codes get 128 added
    has_f16: bool = True  # it converts float16 itself
    # Table look-ups, by their bytes.
    shuffles: Mapping[int, str] = field(default_factory=dict, compare=False)
    permutes: bool = False  # one instruction picks any lanes of two vectors
    has_squares: bool = False  # one instruction multiplies two rows by two tokens, eight bytes deep

    @property
    def lanes(self) -> int:
        return self.width // 4

    @property
    def moves_signs(self) -> bool:
        """Whether signed weights cost it more instructions than small unsigned ones."""
        return issubclass(self.byte_sum, _Avx2)

    @property
    def applies_signs(self) -> bool:
        """Whether it has `signed`. AVX-512 has masks for that."""
        return "avx2" in self.features and not self.permutes

    @property
    def pair_sum(self) -> type[PairSum] | None:
        if self.byte_sum is _Vnni:
            return _VnniPairs
        return PairSum if "avx2" in self.features else None

    def widen(self, bits: Value) -> Value:
        """float16 bits to float32."""
        if bits.lanes == 1:  # LLVM 20 and earlier crash on a vector of one float16 for aarch64
            return self.widen(bits.lane(0)).splat(1)
        if self.has_f16:
            return bits.view(F16).to(F32)
        wide = bits.to(I32, signed=False)
        rest = (wide & 0x7FFF) << 13
        normal = ((rest + (112 << 23)) + (rest > 0x0F7FFFFF).select(rest.like(112 << 23), 0)).view(
            F32
        )
        tiny = (wide & 0x3FF).to(F32) * 2.0**-24
        return ((rest < 0x00800000).select(tiny, normal).view(I32) | (wide & 0x8000) << 16).view(
            F32
        )

    def narrow(self, values: Value) -> Value:
        """float32 to float16 bits, ties to even."""
        if values.lanes == 1:
            return self.narrow(values.lane(0)).splat(1)
        if self.has_f16:
            return values.to(F16).view(I16)
        bits = values.view(I32)
        rest = bits & 0x7FFFFFFF
        normal = (rest - (112 << 23) + 0xFFF + (rest >> 13 & 1)) >> 13
        tiny = (rest.view(F32) + 0.5).view(I32) - 0x3F000000  # the adder does the rounding
        special = (rest > 0x7F800000).select(rest.like(0x7E00), 0x7C00)
        half = (rest < 113 << 23).select(tiny, (rest < 143 << 23).select(normal, special))
        return (half | bits >> 16 & 0x8000).to(I16)

    def signed(self, values: Value, signs: Value) -> Value:
        """Each byte, negated where its sign is negative. No sign may be zero."""
        return values.call("llvm.x86.avx2.psign.b", signs)

    def four_in_every_lane(self, address: Value, offset: int) -> Value:
        """The four bytes at an offset.

        NEON's product takes them from any lane of a register, and x86 from memory.
        """
        if self.byte_sum is _Neon:
            return (address + offset // 16 * 16).load(I32, 4).pick([offset // 4 % 4] * 4).view(I8)
        return (address + offset).load(I32).splat(self.lanes).view(I8)

    def add_square(self, sums: Value, two_tokens: Value, two_rows: Value) -> Value:
        """The lanes are the first token by each row, and then the second."""
        return sums.call("llvm.aarch64.neon.smmla.v4i32.v16i8", two_tokens, two_rows)

    def look_up(self, indices: Value, table: Sequence[int]) -> Value:
        """For each byte, which is below 16, that entry of a table of bytes."""
        if indices.lanes > self.width:
            return join([self.look_up(part, table) for part in indices.split(self.width)])
        if not self.shuffles:
            entries = indices.like(table[0])
            for index, entry in enumerate(table[1:], 1):
                entries = indices.equals(index).select(entries.like(entry), entries)
            return entries
        whole = indices.padded(max(16, indices.lanes))
        tables = whole.like([table[lane % 16] for lane in range(whole.lanes)])
        return tables.call(self.shuffles[whole.lanes], whole).pick(range(indices.lanes))

    def look_up_words(self, indices: Value, table: Value, count: int) -> Value:
        """For 32 indices, those of a table of so many 16-bit words. It needs `permutes`."""
        if count == 64:
            low, high = ((table + start).load(I16, 32) for start in (0, 64))
            return low.call("llvm.x86.avx512.vpermi2var.hi.512", indices, high)
        half = count // 2
        low, high = (self.look_up_words(indices, table + 2 * n, half) for n in (0, half))
        return (indices & half).equals(0).select(low, high)

    def shift_bytes(self, data: Value, shifts: list[int]) -> Value:
        """Each byte shifted right by its own count, with any bits beside it.

        Counts for which `is_one_shift` holds may be negative.
        """
        if is_one_shift(shifts):
            words = data.view(I32)
            counts = [abs(count) for count in shifts[::4]]
            return (words << counts if min(shifts) < 0 else words >> counts).view(I8)
        result = data
        for shift in sorted(set(shifts) - {0}):
            lanes = [lane + data.lanes * (count == shift) for lane, count in enumerate(shifts)]
            result = result.pick(lanes, data >> shift)
        return result


_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512bw", "avx512vl"}
_PSHUFB = {
    16: "llvm.x86.ssse3.pshuf.b.128",
    32: "llvm.x86.avx2.pshuf.b",
    64: "llvm.x86.avx512.pshuf.b.512",
}
_TBL = {16: "llvm.aarch64.neon.tbl1.v16i8"}
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in [
        InstructionSet(
            "avx512-vnni",
            _AVX512 | {"avx512vnni"},
            64,
            32,
            _Vnni,
            True,
            shuffles=_PSHUFB,
            permutes=True,
        ),
        InstructionSet("avx512", _AVX512, 64, 32, _Avx512, shuffles=_PSHUFB, permutes=True),
        InstructionSet("avx-vnni", _AVX2 | {"avxvnni"}, 32, 16, _Vnni, True, shuffles=_PSHUFB),
        InstructionSet("avx2", _AVX2, 32, 16, _Avx2, shuffles=_PSHUFB),
        InstructionSet(
            "neon-i8mm", {"dotprod", "i8mm"}, 16, 32, _Neon, shuffles=_TBL, has_squares=True
        ),
        InstructionSet("neon-dotprod", {"dotprod"}, 16, 32, _Neon, shuffles=_TBL),
        InstructionSet("portable", set(), 16, 16, ByteSum, has_f16=False),
    ]
}
_CORES_WITH_DOTPROD = ("apple-m", "neoverse-")  # for systems that do not tell LLVM their features


@cache
def host() -> InstructionSet:
    """The best that the processor has."""
    present = {flag[1:] for flag in processor().features.split(",") if flag.startswith("+")}
    if processor().name.startswith(_CORES_WITH_DOTPROD):
        present.add("dotprod")
    return next(isa for isa in INSTRUCTION_SETS.values() if isa.features <= present)


def relax(beside: Value) -> None:
    """Tell the processor that this loop is only waiting."""
    triple = beside.builder.module.triple
    if triple.startswith("x86_64"):
        beside.builder.call(
            declared(beside, "llvm.x86.sse2.pause", ir.FunctionType(ir.VoidType(), [])), []
        )
    # Its `yield` takes no time, and this about as long as a pause.
    elif triple.startswith(("aarch64", "arm64")):
        beside.builder.call(
            declared(beside, "llvm.aarch64.isb", ir.FunctionType(ir.VoidType(), [I32])), [I32(15)]
        )
