"""AMX's instructions in portable code, after Intel's pseudocode. A misuse traps, as it does there.

It takes the place of `Amx.emit` alone, so the record of shapes is read as the processor reads it.
"""

import zlib
from pathlib import Path

from llvmlite import ir

from ggmlkit.jit.compiler.amx import Amx
from ggmlkit.jit.compiler.control import loop, when
from ggmlkit.jit.compiler.vectors import F32, I8, I16, I32, I64, declared, stack_memory, zeros


def _widened(address, kind):
    """The numbers in four bytes."""
    if kind == "bf16":
        return (address.load(I16, 2).to(I32, signed=False) << 16).view(F32)
    return address.load(I8, 4).to(I32, signed=kind == "s")


class Modelled(Amx):
    def __init__(self, beside):
        super().__init__(beside)
        self._record = stack_memory(beside, 64)
        self._registers = stack_memory(beside, 8 * 1024)
        self._tilerelease()

    def emit(self, name, *operands, address=None):
        if name.startswith("tdpb"):
            kinds = ["bf16"] * 2 if name == "tdpbf16ps" else name[4:6]
            self._multiply(*operands, *kinds)
        else:
            getattr(self, f"_{name}")(*operands, *([] if address is None else [address]))

    def _require(self, condition):
        with when(~condition):
            trap = declared(condition, "llvm.trap", ir.FunctionType(ir.VoidType(), []))
            condition.builder.call(trap, [])

    def _shape(self, register):
        rows = (self._record + 48 + register).load(I8).to(I64)
        size = (self._record + 16 + 2 * register).load(I16).to(I64)
        self._require(self._record.load(I8).equals(1))
        self._require((rows > 0) & (rows <= 16) & (size > 0) & (size <= 64))
        return rows, size

    def _row(self, register, row):
        return self._registers + 1024 * register + row * 64

    def _ldtilecfg(self, address):
        self._record.store(address.load(I8, 64))
        self._registers.store(zeros(address, I64, 1024))

    def _tilerelease(self):
        self._record.store(zeros(self._record, I8, 64))

    def _tilezero(self, register):
        self._shape(register)
        self._row(register, 0).store(zeros(self._record, I64, 128))

    def _bytes(self, register, stride, address):
        rows, size = self._shape(register)
        for row in loop(rows):
            for n in loop(size):
                yield self._row(register, row) + n, address + row * stride + n

    def _tileloadd64(self, *operands):
        for own, memory in self._bytes(*operands):
            own.store(memory.load(I8))

    def _tilestored64(self, *operands):
        for own, memory in self._bytes(*operands):
            memory.store(own.load(I8))

    def _multiply(self, sums, left, right, left_kind, right_kind):
        (rows, size), (left_rows, depth), (right_rows, right_size) = map(
            self._shape, (sums, left, right)
        )
        self._require(rows.equals(left_rows) & size.equals(right_size))
        self._require(depth.equals(4 * right_rows))
        for m in loop(rows):
            for k in loop(right_rows):
                for n in loop(size, 4):
                    x = _widened(self._row(left, m) + 4 * k, left_kind)
                    terms = x * _widened(self._row(right, k) + n, right_kind)
                    place = self._row(sums, m) + n
                    place.store(place.load(terms.element) + terms.sum())


# Compiled kernels are cached by this name.
Modelled.__qualname__ += str(zlib.crc32(Path(__file__).read_bytes()))
