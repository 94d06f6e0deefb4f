"""Pickles as plain data. Nothing that a pickle names is ever imported or called.

The standard unpickler can be told what a name means, but not kept from allocating gigabytes or
overflowing the stack, so this runs the opcodes itself. The standard library only decodes them.
"""

import io
import pickle
import pickletools
import struct
import warnings
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...checkpoint import File

MAX_OPCODES = 1 << 24


@dataclass(frozen=True)
class Global:
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Call:
    """The inert record of a call: its function and arguments, and what was done to the result."""

    function: object
    arguments: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Instance:
    kind: Global
    state: Any


@dataclass(eq=False)
class Persistent:
    key: Any


class Loaded(NamedTuple):
    value: Any
    end: int
    names: set[Global]


StandIns = Mapping[Global, Callable[..., Any]]
_COMMON: StandIns = {
    Global("collections", "OrderedDict"): lambda pairs=(): {
        _key(key): value for key, value in pairs
    },
    Global("_codecs", "encode"): lambda text, _encoding: str.encode(text, "latin-1"),
}


def _key(key: Any) -> Any:
    """Hashing a nested tuple can take for ever, and a huge integer is there only to collide."""
    simple = isinstance(key, str | bytes | float | None) or (
        isinstance(key, int) and key.bit_length() < 61
    )
    return key if simple else f"{type(key).__name__}@{id(key):x}"


class _Machine:
    """A stack, the stacks that marks have set aside, and a memo."""

    def __init__(
        self, stand_ins: StandIns, persistent: Callable[[Any], Any], allowance: int
    ) -> None:
        self.allowance = allowance  # of items that stand-ins may be given
        self.stand_ins = {**_COMMON, **stand_ins}
        self.persistent = persistent
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.names: set[Global] = set()

    def operations(self) -> dict[str, Callable[[Any], object]]:
        def push(make: Callable[[Any], Any]) -> Callable[[Any], None]:
            def operation(argument: Any) -> None:
                value = make(argument)  # first, since making it may change which stack is current
                self.stack.append(value)

            return operation

        table: dict[str, Callable[[Any], object]] = {
            "PROTO FRAME STOP": lambda _: None,
            "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING "
            "SHORT_BINSTRING UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES "
            "SHORT_BINBYTES BINBYTES8 BYTEARRAY8 NONE": push(lambda literal: literal),
            "NEWTRUE": push(lambda _: True),
            "NEWFALSE": push(lambda _: False),
            "EMPTY_LIST EMPTY_SET": push(lambda _: []),
            "EMPTY_DICT": push(lambda _: {}),
            "EMPTY_TUPLE": push(lambda _: ()),
            "TUPLE1": push(lambda _: self.pop(1)),
            "TUPLE2": push(lambda _: self.pop(2)),
            "TUPLE3": push(lambda _: self.pop(3)),
            "TUPLE": push(lambda _: tuple(self.pop_mark())),
            "LIST FROZENSET": push(lambda _: self.pop_mark()),
            "DICT": push(lambda _: self.assign(self.pop_mark(), {})),
            "DUP": push(lambda _: self.stack[-1]),
            "GET BINGET LONG_BINGET": push(self.memo.__getitem__),
            "GLOBAL": push(lambda text: self.name(*text.split(" ", 1))),
            "STACK_GLOBAL": push(lambda _: self.name(*self.pop(2))),
            "REDUCE NEWOBJ": push(lambda _: self.call(*self.pop(2))),
            "NEWOBJ_EX": push(lambda _: self.call(*self.pop(3)[:2])),
            "INST": push(
                lambda text: self.call(self.name(*text.split(" ", 1)), tuple(self.pop_mark()))
            ),
            "OBJ": push(lambda _: Call((marked := self.pop_mark())[0], tuple(marked[1:]))),
            "BINPERSID": push(lambda _: self.persistent(self.stack.pop())),
            "PUT BINPUT LONG_BINPUT": lambda index: self.memo.update({_key(index): self.stack[-1]}),
            "MEMOIZE": lambda _: self.memo.update({len(self.memo): self.stack[-1]}),
            "MARK": self.mark,
            "POP": lambda _: self.stack.pop() if self.stack else self.pop_mark(),
            "POP_MARK": lambda _: self.pop_mark(),
            "APPEND": lambda _: self.extend(self.pop(1)),
            "APPENDS ADDITEMS": lambda _: self.extend(self.pop_mark()),
            "SETITEM": lambda _: self.assign(self.pop(2), self.stack[-1]),
            "SETITEMS": lambda _: self.assign(self.pop_mark(), self.stack[-1]),
            "BUILD": self.build,
        }
        return {name: operation for names, operation in table.items() for name in names.split()}

    def mark(self, _: None) -> None:
        self.marks.append(self.stack)
        self.stack = []

    def pop_mark(self) -> list[Any]:
        marked = self.stack
        self.stack = self.marks.pop()
        return marked

    def pop(self, count: int) -> tuple[Any, ...]:
        return tuple([self.stack.pop() for _ in range(count)][::-1])

    def name(self, module: object, name: object) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a name is not text")
        self.names.add(Global(module, name))
        return Global(module, name)

    def call(self, function: object, arguments: tuple[Any, ...]) -> Any:
        if not isinstance(arguments, tuple):
            raise TypeError("arguments are not a tuple")
        if isinstance(function, Global) and function in self.stand_ins:
            self.allowance -= sum(len(each) for each in arguments if isinstance(each, Sized))
            if self.allowance < 0:  # the memo lets one large argument be copied again and again
                raise ValueError("too much copying")
            return self.stand_ins[function](*arguments)
        return Call(function, arguments)

    def extend(self, values: Any) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            target.items.update(enumerate(values, len(target.items)))
        else:
            list.extend(target, values)

    def assign(self, flat: Any, target: Any) -> Any:
        dict.update(
            target.items if isinstance(target, Call) else target,
            zip(map(_key, flat[::2]), flat[1::2]),
        )
        return target

    def build(self, _: None) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Call):
            self.stack[-1].state = state


def load(
    file: File,
    data: bytes,
    start: int = 0,
    stand_ins: StandIns | None = None,
    persistent: Callable[[Any], Any] = Persistent,
) -> Loaded:
    """The pickle at `start`.

    A call to a name in `stand_ins` runs ours; any other call stays a `Call`.
    """
    machine = _Machine(stand_ins or {}, persistent, 8 * len(data))
    stream = io.BytesIO(data)
    operations = machine.operations()
    stream.seek(start)
    try:
        with warnings.catch_warnings(action="ignore"):  # of bad escapes in text opcodes
            for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
                if count > MAX_OPCODES:
                    raise file.damaged(f"its pickle has more than {MAX_OPCODES:,} instructions")
                operations[opcode.name](argument)
        return Loaded(machine.stack.pop(), stream.tell(), machine.names)
    except (ValueError, LookupError, TypeError, OverflowError):
        if stream.tell() >= len(data):
            ending = "is cut short"
        else:
            ending = f"is malformed at byte {stream.tell():,}"
        raise file.damaged(f"its pickle {ending}") from None


def dump(value: object, protocol: int = 2) -> bytes:
    """A pickle in the few opcodes that `torch.load(weights_only=True)` accepts.

    Bytes need protocol 3.
    """
    return pickle.PROTO + bytes([protocol]) + _encode(value) + pickle.STOP


def _encode(value: Any) -> bytes:
    match value:
        case None | True | False:
            return {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
        case int():
            small = -(2**31) <= value < 2**31
            if small:
                return pickle.BININT + struct.pack("<i", value)
            return pickle.LONG1 + struct.pack("<Bq", 8, value)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            data = value.encode(errors="surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        case bytes():
            return pickle.BINBYTES + struct.pack("<I", len(value)) + value
        case tuple():
            return pickle.MARK + b"".join(map(_encode, value)) + pickle.TUPLE
        case dict():
            pairs = b"".join(_encode(key) + _encode(item) for key, item in value.items())
            return pickle.EMPTY_DICT + pickle.MARK + pairs + pickle.SETITEMS
        case Global(module, name):
            return pickle.GLOBAL + f"{module}\n{name}\n".encode()
        case Call(function, arguments):
            return _encode(function) + _encode(arguments) + pickle.REDUCE
        case Instance(kind, state):
            return (
                _encode(kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + _encode(state) + pickle.BUILD
            )
        case Persistent(key):
            return _encode(key) + pickle.BINPERSID
    raise TypeError(f"cannot pickle {type(value)}")
