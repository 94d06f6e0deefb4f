"""Intel's tile registers: eight matrices of up to 16 rows of 64 bytes, and their products.

A product adds to sums [token, row] from activations [token, column] and from weights that lie as in
a panel: [four bytes of columns, row, those bytes].
"""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache

from llvmlite import ir

from .assembler import processor
from .vectors import I8, I16, I64, Value, declared, stack_memory, zeros

ROWS = 16
ROW_BYTES = 64
# By the types of the activations and the weights.
PRODUCTS = {("i8", "i8"): "tdpbssd", ("i8", "u8"): "tdpbsud", ("bf16", "bf16"): "tdpbf16ps"}
_FEATURES = {"+amx-tile", "+amx-int8", "+amx-bf16", "+avx512vnni"}
_ARCH_PRCTL = 158
_REQUEST_PERMISSION = 0x1023
_TILE_DATA = 18

Shape = tuple[Value | int, int]  # rows, and the bytes in each


class Amx:
    """Each method emits one instruction."""

    def __init__(self, beside: Value) -> None:
        self._beside = beside

    def emit(self, name: str, *operands: int | Value, address: Value | None = None) -> None:
        """Numbers are registers. An address comes after the first of them."""
        raws = [I8(each) if isinstance(each, int) else each.raw for each in operands]
        if address is not None:
            raws.insert(min(1, len(raws)), address.pointer(I8))
        kind = ir.FunctionType(ir.VoidType(), [raw.type for raw in raws])
        self._beside.builder.call(declared(self._beside, f"llvm.x86.{name}", kind), raws)

    def configure(self, shapes: Sequence[Shape]) -> None:
        """| palette | 15 zeros | each register's bytes in a row, in 16 bits | and its rows |"""
        record = stack_memory(self._beside, 64)
        record.store(zeros(record, I8, 64).like([1] + [0] * 63))
        for register, (rows, size) in enumerate(shapes):
            (record + 16 + 2 * register).store(record.like(size).to(I16))
            (record + 48 + register).store(record.like(rows).to(I8))
        self.emit("ldtilecfg", address=record)

    def clear(self, register: int) -> None:
        self.emit("tilezero", register)

    def load(self, register: int, address: Value, stride: Value | int) -> None:
        self.emit("tileloadd64", register, address.like(stride).to(I64), address=address)

    def store(self, register: int, address: Value, stride: Value | int) -> None:
        self.emit("tilestored64", register, address.like(stride).to(I64), address=address)

    def multiply(self, types: tuple[str, str], sums: int, x: int, weights: int) -> None:
        self.emit(PRODUCTS[types], sums, x, weights)

    def release(self) -> None:
        """Or the system would save 8 kB at each switch of threads."""
        self.emit("tilerelease")


Unit = Callable[[Value], Amx]  # it, or a model of it


def _is_granted() -> bool:
    """Linux ends a process that uses the tiles without asking. Windows grants them at first use."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    numbers = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return bool(ctypes.CDLL(None).syscall(*numbers) == 0)


@cache
def matrix_unit() -> Unit | None:
    """Only on request, since its kernels have never run on a processor that has it."""
    is_wanted = os.environ.get("GGMLKIT_AMX", "0") != "0"
    is_present = _FEATURES.issubset(processor().features.split(","))
    return Amx if is_wanted and is_present and _is_granted() else None
