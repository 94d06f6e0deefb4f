"""From a Python function that emits a kernel to machine code that can be called.

Every routine has one C signature, `void (int64 *arguments, int64 *task)`, so routines reach each
other by address. A step is then compiled once, and not once for every storage type that it may
meet.

A parameter's annotation says when it is known. Those of `_READERS` are read from `arguments` as the
routine runs, as are groups of them, which derive from `Arguments`. `InstructionSet` and `Work` are
supplied. Any other is a constant: each value of it has a routine of its own.
"""

import ctypes
import inspect
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from llvmlite import binding, ir

from ...host import thread_count
from ...quant import Array
from . import caching
from .arrays import Arguments, Float, Integers, Matrix, Vector
from .assembler import assemble, processor, target_machine
from .isa import InstructionSet, host
from .vectors import F32, I64, Value, table_of
from .work import Work

Emitter = Callable[..., None]

_SIGNATURE = ir.FunctionType(ir.VoidType(), [I64, I64])
_CALLABLE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_READERS: dict[object, Callable[[Iterator[Value]], object]] = {
    Value: lambda addresses: next(addresses).load(I64),
    Float: lambda addresses: next(addresses).load(F32),
    Vector: lambda addresses: Vector(*(next(addresses).load(I64) for _ in range(2))),
    Integers: lambda addresses: Integers(*(next(addresses).load(I64) for _ in range(2))),
    Matrix: lambda addresses: Matrix(*(next(addresses).load(I64) for _ in range(3))),
}
_addresses: dict[str, int] = {}  # of the code that has been loaded
_linking = threading.RLock()
# A child would inherit llvmlite's lock from a thread that it does not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_linking.acquire, after_in_parent=_linking.release, after_in_child=_linking.release
    )


@cache
def _annotations(emit: Emitter) -> list[Any]:
    return [parameter.annotation for parameter in inspect.signature(emit).parameters.values()]


def _members(kind: Any) -> list[Any]:
    """The kinds of the fields, if it is a group of arguments."""
    is_group = isinstance(kind, type) and issubclass(kind, Arguments)
    return list(kind.__annotations__.values()) if is_group else []


class Routine:
    """Callers know the address of its `entry`, which `link` fills.

    So all that a model needs is compiled at once.
    """

    def __init__(self, emit: Emitter, constants: Sequence[object]) -> None:
        self._emit = emit
        self._constants = constants
        self.name = re.sub(
            r"\W+", "_", "_".join(map(str, (emit.__module__, emit.__name__, *constants)))
        )
        self.entry = ctypes.c_int64(0)

    def source(self, isa: InstructionSet, triple: str) -> str:
        module = ir.Module()
        module.triple = triple
        function = ir.Function(module, _SIGNATURE, self.name)
        function.attributes.add("nounwind")
        builder = ir.IRBuilder(function.append_basic_block())
        table, task = (Value(builder, argument) for argument in function.args)
        addresses = (table + 8 * index for index in count())
        constants = iter(self._constants)
        supplied = {InstructionSet: lambda _: isa, Work: lambda _: Work(isa, task)}
        readers = _READERS | supplied

        def argument(kind: Any) -> object:
            if _members(kind):
                return kind(*map(argument, _members(kind)))
            return readers[kind](addresses) if kind in readers else next(constants)

        self._emit(*map(argument, _annotations(self._emit)))
        builder.ret_void()
        return str(module)

    def __call__(self, arguments: Array) -> None:
        """Run it with the GIL released."""
        link([self])
        _CALLABLE(self.entry.value)(arguments.ctypes.data, 0)


@cache
def kernel(emit: Emitter, *constants: Any) -> Routine:
    """Constants that differ must have different `str`s."""
    return Routine(emit, constants)


def bound(emit: Emitter, arguments: Sequence[Any]) -> tuple[Routine, Array]:
    """The routine for the constants among the arguments, and the rest as it reads them."""
    kinds = [kind for kind in _annotations(emit) if kind not in (InstructionSet, Work)]
    pairs: list[tuple[Any, Any]] = []
    for kind, argument in zip(kinds, arguments, strict=True):
        if _members(kind):
            pairs += zip(_members(kind), argument, strict=True)
        else:
            pairs.append((kind, argument))
    constants = [argument for kind, argument in pairs if kind not in _READERS]
    others = [
        float(argument) if kind is Float else argument
        for kind, argument in pairs
        if kind in _READERS
    ]
    return kernel(emit, *constants), words(*others)


def words(*arguments: Array | Routine | float) -> Array:
    """Arguments as a routine reads them.

    An array is its address and shape. The caller keeps them alive.
    """
    flat: list[int] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            flat += [argument.ctypes.data, *argument.shape]
        elif isinstance(argument, Routine):
            flat.append(ctypes.addressof(argument.entry))
        else:
            flat.append(
                int(np.float32(argument).view(np.int32))
                if isinstance(argument, float)
                else argument
            )
    return np.array(flat, np.int64)


def call(entry: Value, *arguments: Value) -> None:
    """From one routine, call another."""
    call_with(entry, table_of(arguments), entry.like(0))


def call_with(entry: Value, arguments: Value, task: Value) -> None:
    entry.builder.call(entry.load(I64).pointer(_SIGNATURE), [arguments.raw, task.raw])


@cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(processor()))


@cache
def _announce() -> None:
    note = "compiling kernels for this processor (%s). Later runs will find them in a cache."
    logging.getLogger("ggmlkit").info(note, host().name)


def _compiled(routines: Sequence[Routine]) -> dict[str, bytes]:
    _announce()
    sources = [routine.source(host(), processor().triple) for routine in routines]
    objects = dict(zip((routine.name for routine in routines), assemble(sources, thread_count())))
    for name, code in objects.items():
        caching.save(name, code)
    return objects


def link(routines: Iterable[Routine]) -> None:
    """Load their code, from the cache where it is there."""
    waiting = [routine for routine in routines if not routine.entry.value]
    if not waiting:
        return
    with _linking:
        new = {routine.name: routine for routine in waiting if routine.name not in _addresses}
        objects = {name: code for name in new if (code := caching.load(name))}
        missing = [routine for name, routine in new.items() if name not in objects]
        if missing:
            objects |= _compiled(missing)
        for code in objects.values():
            _engine().add_object_file(binding.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _addresses.update({name: _engine().get_function_address(name) for name in objects})
        for routine in waiting:
            routine.entry.value = _addresses[routine.name]
