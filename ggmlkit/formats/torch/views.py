"""A torch tensor is a strided view of a storage.

These stand in for torch's own classes and functions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...checkpoint import Range, Tensor
from ...checkpoint.sources import Computed
from ...checkpoint.tensor import check_shape
from ...errors import UnsupportedError
from ...quant import PLAIN, Bytes, StorageType
from .pickles import Global

MAX_EXPANSION = 1 << 26  # elements that a view may have beyond its storage's, by repeating them

# Our name: torch's dtype, and its storage class if it has one.
DTYPES = {
    "f64": ("float64", "DoubleStorage"), "f32": ("float32", "FloatStorage"),
    "f16": ("float16", "HalfStorage"), "bf16": ("bfloat16", "BFloat16Storage"),
    "i64": ("int64", "LongStorage"), "i32": ("int32", "IntStorage"),
    "i16": ("int16", "ShortStorage"), "i8": ("int8", "CharStorage"), "u8": ("uint8", "ByteStorage"),
    "bool": ("bool", "BoolStorage"), "c64": ("complex64", "ComplexFloatStorage"),
    "c128": ("complex128", "ComplexDoubleStorage"), "u16": ("uint16", None),
    "u32": ("uint32", None), "u64": ("uint64", None), "f8_e4m3": ("float8_e4m3fn", None),
    "f8_e5m2": ("float8_e5m2", None), "f8_e8m0": ("float8_e8m0fnu", None),
    "f8_e4m3fnuz": ("float8_e4m3fnuz", None), "f8_e5m2fnuz": ("float8_e5m2fnuz", None),
}  # fmt: skip
UNTYPED = Global("torch.storage", "UntypedStorage")
TYPES = {UNTYPED: PLAIN["u8"]} | {
    Global(module, spelling): PLAIN[name]
    for name, spellings in DTYPES.items()
    for spelling in spellings
    for module in ("torch", "torch.cuda")
    if spelling
}


@dataclass(frozen=True)
class Storage:
    kind: Global
    key: str
    count: int
    skip: int = 0  # elements before this window, in very old files


@dataclass(frozen=True)
class View:
    storage: Storage
    kind: Global
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    negated: bool = False


def type_of(kind: Global, origin: object) -> StorageType:
    if kind not in TYPES:
        raise UnsupportedError(
            f"{origin} holds tensors of {kind}, which ggmlkit cannot read. Save them as floats."
        )
    return TYPES[kind]


def persistent(key: Any) -> Storage | None:
    if key[0] == "module":  # the source code of a pickled module's class
        return None
    _, kind, name, _location, count, *rest = key
    skip = rest[0][1] if rest and rest[0] else 0
    if not (
        isinstance(kind, Global) and type(name) in (str, int) and type(count) is type(skip) is int
    ):
        raise TypeError("not a storage")
    return Storage(kind, str(name), count, skip)


def _view(place: tuple[Any, ...], kind: Any = None, flags: Any = None) -> View:
    storage, offset, shape, strides = place
    if not (
        isinstance(storage, Storage)
        and isinstance(kind, Global | None)
        and len(shape) == len(strides) < 65
    ):
        raise TypeError("not a tensor")
    if not all(
        type(number) is int and 0 <= number < 2**62
        for number in (offset, storage.skip, *shape, *strides)
    ):
        raise ValueError("not a tensor")
    negated = isinstance(flags, dict) and flags.get("neg") is True
    return View(
        storage, kind or storage.kind, storage.skip + offset, tuple(shape), tuple(strides), negated
    )


def _untyped_view(*given: Any) -> View:
    """Storage, offset, shape and strides; then requires_grad, hooks and flags."""
    return _view(given[:4], None, *given[6:7])


def _typed_view(*given: Any) -> View:
    """The same, with a dtype before the flags."""
    return _view(given[:4], *given[6:8])


def _first(value: Any, *_: Any) -> Any:
    return value


def _from_type(function: Any, _class: Any, arguments: Any, _attributes: Any) -> Any:
    known = (
        isinstance(function, Global) and function.module == "torch._utils" and function in STAND_INS
    )
    return STAND_INS[function](*arguments) if known else None


STAND_INS: dict[Global, Callable[..., Any]] = {
    Global("torch._utils", "_rebuild_tensor"): _untyped_view,
    Global("torch._utils", "_rebuild_tensor_v2"): _untyped_view,
    Global("torch._utils", "_rebuild_tensor_v3"): _typed_view,
    Global("torch._utils", "_rebuild_parameter"): _first,
    Global("torch._utils", "_rebuild_parameter_with_state"): _first,
    Global("torch._tensor", "_rebuild_from_type_v2"): _from_type,
    Global("torch._tensor", "_rebuild_from_type"): _from_type,
    Global("torch", "Size"): _first,
}


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def as_tensor(view: View, data: Range, name: str) -> Tensor:
    file = data.file
    shape = view.shape
    storage = type_of(view.kind, file.path)
    check_shape(file, shape, name)
    if view.negated:
        raise UnsupportedError(
            f"{file.path}: {name} is a negated view. Save tensor.resolve_neg() instead."
        )
    if 0 in shape:
        return Tensor.stored(file, data.start, shape, storage, name)
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, view.strides))
    if (view.offset + span) * storage.size > data.size:
        raise file.damaged(f"{name} reaches beyond its storage of {data.size:,} bytes")
    if math.prod(shape) > span + MAX_EXPANSION:
        raise file.damaged(f"{name} claims {math.prod(shape):,} elements from {span:,} stored ones")
    start = data.start + view.offset * storage.size
    if all(
        length == 1 or ours == theirs
        for length, ours, theirs in zip(shape, contiguous_strides(shape), view.strides)
    ):
        return Tensor.stored(file, start, shape, storage, name)

    def gather(first: int, stop: int) -> Bytes:
        elements = file.array(start, span * storage.size).view(f"V{storage.size}")
        indices = np.unravel_index(np.arange(first, stop), (1, *shape[:-1]))[1:]
        rows = sum(
            (index * stride for index, stride in zip(indices, view.strides)),
            np.zeros(stop - first, int),
        )
        gathered: Bytes = elements[rows[:, None] + np.arange(shape[-1]) * view.strides[-1]].view(
            np.uint8
        )
        return gathered

    return Tensor(shape, storage, Computed(math.prod(shape[:-1]), gather), name)
