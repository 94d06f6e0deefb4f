"""Turning kernels into machine code through Numba, and keeping it on disk.

Every routine has one C signature, `void (int64 *arguments, int64 *work)`, so routines reach each other by
address. A step is then compiled once, and not once for every storage type that it may meet.
"""

import ctypes
import hashlib
import inspect
import logging
import os
import re
import threading
import types
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ..quant import Array, Bytes, Floats
from . import caching
from .isa import InstructionSet, host
from .vectors import I64, Value

Function = TypeVar("Function", bound=Callable[..., Any])
Vector = Annotated[Floats, numba.float32[::1]]
Matrix = Annotated[Floats, numba.float32[:, ::1]]
ByteMatrix = Annotated[Bytes, numba.uint8[:, ::1]]
Integers = Annotated[Array, numba.int64[::1]]
IntegerMatrix = Annotated[Array, numba.int64[:, ::1]]

# Sums may be reordered and fused, but NaN and infinity must still get through.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy"}
_SIGNATURE = ir.FunctionType(ir.VoidType(), [I64, I64])
_log = logging.getLogger("ggmlkit")
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child would inherit Numba's locks from a thread that it does not have
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Work(NamedTuple):
    """One task of a step."""

    piece: int
    first: int  # token of the batch
    stop: int
    position: int  # of the batch's first token
    tokens: int  # in the batch
    outputs: int  # tokens whose logits are wanted
    scratch: int  # the address of this thread's own memory
    cache: int  # the address of a table of the cache's arrays
    capacity: int  # of the cache, in positions
    stride: int = 1  # from one token's position to the next one's: 0 if each is of a sequence of its own
    states: int = 0  # the address of a table of the recurrent states


class Routine(NamedTuple):
    address: int
    owner: object  # keeps the code alive

    def __call__(self, arguments: Array, work: int = 0) -> None:
        """Run it with the GIL released."""
        _CALLABLE(self.address)(arguments.ctypes.data, work)


_CALLABLE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


def words(*arguments: Array | float) -> Array:
    """Arguments as a routine reads them. An array is its address and shape; the caller keeps it alive."""
    flat: list[int] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            flat += [argument.ctypes.data, *argument.shape]
        else:
            flat.append(int(np.float32(argument).view(np.int32)) if isinstance(argument, float) else argument)
    return np.array(flat, np.int64)


def inline(function: Function) -> Function:
    """A plain function that steps may call."""
    register_jitable(**_OPTIONS)(function)
    return function


def primitive(returns: Any = numba.void) -> Callable[[Callable[..., Value | None]], Callable[..., Any]]:
    """A function on `Value`s, as something that steps may call with scalars."""

    def decorate(emit: Callable[..., Value | None]) -> Callable[..., Any]:
        def define(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
                result = emit(*(Value(builder, raw) for raw in cgutils.unpack_tuple(builder, packed[0])))
                return context.get_dummy_value() if result is None else result.raw

            return returns(numba.types.StarArgTuple.from_types(kinds)), generate

        defined: Callable[..., Any] = intrinsic(define)
        return defined

    return decorate


@primitive()
def call(routine: Value, *arguments: Value) -> None:
    """Call a vector kernel by its address."""
    builder = routine.builder
    table = Value(builder, builder.ptrtoint(cgutils.alloca_once(builder, I64, len(arguments)), I64))
    for index, argument in enumerate(arguments):
        (table + 8 * index).store(argument.to(I64))
    builder.call(routine.pointer(_SIGNATURE), [table.raw, table.raw])


@primitive()
def call_step(routine: Value, arguments: Value, work: Value) -> None:
    routine.builder.call(routine.pointer(_SIGNATURE), [arguments.raw, work.raw])


def _body(arguments: int, work: int) -> None:
    """Stands for each routine's own body in the globals of its own copy of `_entry`."""


def _entry(arguments: int, work: int) -> None:
    _body(arguments, work)


@cache
def _source_digest() -> str:
    """Numba's cache watches one file. Naming routines after all their sources makes it watch the rest."""
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("kernels/*.py"), *package.glob("quant/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


@cache
def _announce() -> None:
    _log.info("compiling kernels for this processor (%s). Later runs will find them in a cache.", host().name)


def _compile(name: str, body: Any) -> Routine:
    name = re.sub(r"\W+", "_", f"{name}_{host().name}_{_source_digest()}")
    entry = types.FunctionType(_entry.__code__, {"__name__": __name__, "_body": body}, name)
    entry.__qualname__ = name
    with _compiling:
        compiled = caching.compiled(entry, "void(int64, int64)", error_model="numpy")
    return Routine(compiled.address, compiled)


def emit_kernel(emit: Callable[..., None], isa: InstructionSet, settings: Sequence[Any], table: Value) -> None:
    """A kernel takes an instruction set, its settings, and then the integers in a table."""
    count = len(inspect.signature(emit).parameters) - 1 - len(settings)
    emit(isa, *settings, *((table + 8 * index).load(I64) for index in range(count)))


@cache
def kernel(emit: Callable[..., None], *settings: Any) -> Routine:
    """A vector kernel, specialised for its settings, which must have distinct `str`s."""

    def body(table: Value, _work: Value) -> None:
        _announce()
        emit_kernel(emit, host(), settings, table)

    return _compile("_".join(map(str, (emit.__name__, *settings))), primitive()(body))


@cache
def step(function: Callable[..., None]) -> Routine:
    """A Numba function of a `Work` and of arguments that its annotations describe."""
    scalars = {
        int: numba.int64,
        float: numba.float32,
        Work: numba.types.NamedUniTuple(numba.int64, len(Work._fields), Work),
    }
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    kinds = [get_args(annotation)[1] if get_args(annotation) else scalars[annotation] for annotation in annotations]

    def define(_: Any, arguments: Any, work: Any) -> Any:
        _announce()
        return numba.types.Tuple(kinds)(arguments, work), _unpack_arguments

    unpack, compiled = intrinsic(define), numba.njit(**_OPTIONS)(function)

    def body(arguments: int, work: int) -> None:
        compiled(*unpack(arguments, work))

    # Symbols are made of a name and a count, and counts repeat among the processes that fill one cache.
    body.__qualname__ = f"{function.__name__}_step"
    return _compile(f"{function.__module__.rpartition('.')[2]}_{function.__name__}", numba.njit(body))


def _unpack_arguments(context: Any, builder: Any, signature: Any, addresses: Any) -> Any:
    """The inverse of `words`."""
    table, work = (Value(builder, address) for address in addresses)
    places = (table + 8 * index for index in range(1 << 10))

    def read(kind: Any) -> Any:
        if isinstance(kind, numba.types.NamedUniTuple):
            return context.make_tuple(builder, kind, [(work + 8 * n).load(I64).raw for n in range(kind.count)])
        if not isinstance(kind, numba.types.Array):
            return next(places).load(context.get_value_type(kind)).raw
        address, *shape = (next(places).load(I64) for _ in range(1 + kind.ndim))
        array, size = context.make_array(kind)(context, builder), address.like(kind.dtype.bitwidth // 8)
        context.populate_array(
            array,
            data=address.pointer(context.get_data_type(kind.dtype)),
            shape=[length.raw for length in shape],
            strides=[(length * size).raw for length in shape[1:]] + [size.raw],
            itemsize=size.raw,
            meminfo=None,
        )
        return array._getvalue()

    return context.make_tuple(builder, signature.return_type, [read(kind) for kind in signature.return_type])


@primitive(numba.types.CPointer(numba.float32))
def _float_pointer(address: Value) -> Value:
    return Value(address.builder, address.pointer(ir.FloatType()))


@inline
def floats_at(address: int, rows: int, columns: int) -> Floats:
    matrix: Floats = numba.carray(_float_pointer(address), (rows, columns))
    return matrix


@primitive(numba.int64)
def integer_at(address: Value) -> Value:
    return address.load(I64)
