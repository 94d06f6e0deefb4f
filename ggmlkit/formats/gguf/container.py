"""One GGUF file: typed keys, a table of tensors, then their aligned data.

A value keeps its stored type: a NumPy scalar or array, a str, a list of str, or a tuple of arrays.
The gguf package's reader is too slow on a vocabulary, and its writer needs each tensor whole in
memory.
"""

import struct
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...checkpoint import File, Tensor
from ...errors import UnsupportedError
from ...quant import GGML_IDS, UnknownType, ggml_type, unknown_type
from ..reading.cursor import MAX_TENSORS, MAX_TOKENS, Cursor, refuse_overlaps
from ..writing.output import OutputFile
from .strings import read_strings

MAGIC = b"GGUF"
MAX_KEYS = 1 << 16
MAX_NESTING = 8
MAX_ALIGNMENT = 1 << 24
STRING = 8
ARRAY = 9
_CODES = ["u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", None, None, "<u8", "<i8", "<f8"]
_DTYPES = {number: np.dtype(code) for number, code in enumerate(_CODES) if code}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}


class Contents(NamedTuple):
    version: int
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class _Reader:
    def __init__(self, file: File) -> None:
        self.cursor = Cursor(file, len(MAGIC))
        self.version = self.cursor.integer()
        if self.version and not self.version & 0xFFFF:
            raise UnsupportedError(
                f"{file.path} is a big-endian GGUF. Make it little-endian with "
                "gguf-convert-endian, then try again."
            )
        if not 1 <= self.version <= 3:
            raise UnsupportedError(
                f"{file.path} is GGUF version {self.version}, and ggmlkit reads 1 to 3. "
                "If it is not damaged, upgrade."
            )
        self.length = "I" if self.version == 1 else "Q"
        self.arrays_left = MAX_TENSORS

    def count(self, most: int, things: str) -> int:
        return self.cursor.limited(self.cursor.integer(self.length), most, things)

    def string(self) -> str:
        return self.cursor.take(self.cursor.integer(self.length)).decode(errors="surrogateescape")

    def numbers(self, kind: int, count: int) -> Any:
        if kind not in _DTYPES:
            raise self.cursor.file.damaged(f"{self.cursor.what} has the unknown value type {kind}")
        return np.frombuffer(self.cursor.take(count * _DTYPES[kind].itemsize), _DTYPES[kind])

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind != ARRAY:
            return self.string() if kind == STRING else self.numbers(kind, 1)[0]
        self.cursor.limited(depth, MAX_NESTING, "levels of arrays")
        kind = self.cursor.integer()
        if kind == ARRAY:
            count = self.count(self.arrays_left, "more arrays in arrays")
            self.arrays_left -= count
            return tuple(self.value(ARRAY, depth + 1) for _ in range(count))
        if kind == STRING:
            return read_strings(self.cursor, self.count(MAX_TOKENS, "strings"), self.length)
        return self.numbers(kind, self.cursor.integer(self.length))


def alignment_of(metadata: Mapping[str, Any]) -> int | None:
    value = metadata.get("general.alignment", 32)
    if isinstance(value, int | np.integer) and 0 < value <= MAX_ALIGNMENT:
        return int(value)
    return None


def read_contents(file: File) -> Contents:
    if file.head(4) != MAGIC[: file.size]:
        raise file.damaged("it does not begin as a GGUF file does")
    reader = _Reader(file)
    cursor = reader.cursor
    metadata = {}
    tensor_count = reader.count(MAX_TENSORS, "tensors")
    key_count = reader.count(MAX_KEYS, "keys")
    for _ in range(key_count):
        cursor.what = "the header"
        key = reader.string()
        cursor.what = f"the key {key:.80}"
        if key in metadata:
            raise file.damaged(f"it holds {cursor.what} twice")
        metadata[key] = reader.value(cursor.integer())
    cursor.what = "the table of tensors"
    table = []
    for _ in range(tensor_count):
        name = reader.string()
        shape = cursor.unpack(
            f"{cursor.limited(cursor.integer(), 8, 'dimensions')}{reader.length}"
        )[::-1]
        table.append((name, shape, cursor.integer(), cursor.integer("Q")))
    alignment = alignment_of(metadata)
    if alignment is None:
        raise file.damaged("its general.alignment is impossible")
    cursor.align(alignment)
    tensors = {}
    starts = sorted([*(offset for *_, offset in table), file.size - cursor.position])
    for name, shape, type_id, offset in table:
        if name in tensors or offset % alignment:
            raise file.damaged(f"{name:.80} is listed twice or is not aligned")
        storage = ggml_type(type_id) or unknown_type(f"type{type_id}")
        tensors[name] = Tensor.stored(file, cursor.position + offset, shape, storage, name)
        if isinstance(storage, UnknownType):  # all that lies before the next tensor is its own
            end = starts[min(bisect_right(starts, offset), len(starts) - 1)]
            tensors[name] = replace(tensors[name], file_bytes=max(0, end - offset))
    refuse_overlaps(file, ((offset, tensors[name].nbytes, name) for name, _, _, offset in table))
    return Contents(reader.version, metadata, tensors)


def _kind(value: Any) -> int:
    if isinstance(value, str):
        return STRING
    if isinstance(value, np.generic):
        return _NUMBERS[value.dtype]
    return ARRAY


def _encode_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return len(data).to_bytes(8, "little") + data


def encode(value: Any) -> bytes:
    if isinstance(value, str):
        return _encode_string(value)
    if isinstance(value, np.generic):
        return value.tobytes()
    if isinstance(value, np.ndarray):
        return struct.pack("<IQ", _NUMBERS[value.dtype], len(value)) + value.tobytes()
    if isinstance(value, list):
        return struct.pack("<IQ", STRING, len(value)) + b"".join(map(_encode_string, value))
    return struct.pack("<IQ", ARRAY, len(value)) + b"".join(map(encode, value))


class GgufFile(OutputFile):
    metadata: Mapping[str, Any]


def write_contents(
    path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> OutputFile:
    alignment = alignment_of(metadata) or 32
    offset = 0
    header = [MAGIC, struct.pack("<I2Q", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        header += [encode(key), struct.pack("<I", _kind(value)), encode(value)]
    for name, tensor in tensors.items():
        shape = tensor.shape[::-1]
        header += [
            encode(name),
            struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, GGML_IDS[tensor.type], offset),
        ]
        offset += tensor.nbytes + -tensor.nbytes % alignment
    out = GgufFile(path, b"".join(header))
    out.metadata = metadata
    out.align(alignment)
    for tensor in tensors.values():
        out.add(tensor)
        out.align(alignment)
    return out


def plain(value: Any) -> Any:
    """A value in Python's own types. A float32 becomes its shortest decimal, such as 1e-05."""
    if isinstance(value, np.floating):
        return float(str(value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def type_name(value: Any) -> str:
    if isinstance(value, np.generic | np.ndarray):
        return f"{value.dtype}[{value.size}]" if value.ndim else str(value.dtype)
    if isinstance(value, str):
        return "string"
    items = "string" if isinstance(value, list) else "array"
    return f"{items}[{len(value)}]"


def typed(value: Any) -> Any:
    """A Python value in the type that llama.cpp expects of such a key."""
    kinds = {bool: np.bool_, int: np.uint32, float: np.float32}
    if type(value) is tuple and value and type(value[0]) in kinds:
        return np.array(value, np.int32 if type(value[0]) is int else kinds[type(value[0])])
    return kinds[type(value)](value) if type(value) in kinds else value
