"""A torch zip that loads with `weights_only=True` and `mmap=True`.

zipfile can neither align records nor tell a size beforehand, so the archive is laid out here,
always as zip64.
"""

import struct
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...checkpoint import Tensor
from ..writing.output import Custom, OutputFile, Stream
from .pickles import Call, Global, Persistent, dump
from .views import DTYPES, UNTYPED, contiguous_strides

ALIGNMENT = 64
_ZIP64 = 45
_UTF8 = 0x800
_DATE = 0x21
_SEE_EXTRA = 0xFFFFFFFF


@dataclass
class _Record:
    name: bytes
    content: bytes | Tensor
    offset: int
    crc: int = 0

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.nbytes

    def _fields(self, extra: bytes) -> bytes:
        sizes = (_SEE_EXTRA, _SEE_EXTRA, len(self.name), len(extra))
        return struct.pack("<5H3I2H", _ZIP64, _UTF8, 0, 0, _DATE, self.crc, *sizes)

    def local_header(self) -> bytes:
        extra = struct.pack("<2H2Q", 1, 16, self.size, self.size)
        padding = -(self.offset + 30 + len(self.name) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        return b"PK\x03\x04" + self._fields(extra) + self.name + extra

    def directory_entry(self) -> bytes:
        extra = struct.pack("<2H3Q", 1, 24, self.size, self.size, self.offset)
        place = struct.pack("<3H2I", 0, 0, 0, 0, _SEE_EXTRA)
        return (
            b"PK\x01\x02"
            + struct.pack("<H", _ZIP64)
            + self._fields(extra)
            + place
            + self.name
            + extra
        )

    def write(self, stream: Stream) -> None:
        """The header comes first but holds the CRC, so it is written twice."""
        stream.file.write(self.local_header())
        chunks: Iterable[bytes | memoryview]
        if isinstance(self.content, bytes):
            chunks = [self.content]
        else:
            chunks = (t.data for t in stream.tiles(self.content))
        for chunk in chunks:
            self.crc = zlib.crc32(chunk, self.crc)
            stream.file.write(chunk)
        end = stream.file.tell()
        stream.file.seek(self.offset)
        stream.file.write(self.local_header())
        stream.file.seek(end)


def _directory(records: list[_Record], offset: int) -> bytes:
    entries = b"".join(record.directory_entry() for record in records)
    count = len(records)
    end64 = struct.pack(
        "<4sQ2H2I4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, len(entries), offset
    )
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + len(entries), 1)
    short = min(count, 0xFFFF)
    end = struct.pack(
        "<4s4H2IH", b"PK\x05\x06", 0, 0, short, short, len(entries), min(offset, _SEE_EXTRA), 0
    )
    return entries + end64 + locator + end


def _rebuild(tensor: Tensor, key: int) -> Call:
    dtype, storage_class = DTYPES[tensor.type]
    if storage_class:
        kind = Global("torch", storage_class)
        count = tensor.size
    else:
        kind = UNTYPED
        count = tensor.nbytes
    storage = Persistent(("storage", kind, str(key), "cpu", count))
    hooks = Call(Global("collections", "OrderedDict"), ())
    arguments = (storage, 0, tensor.shape, contiguous_strides(tensor.shape), False, hooks)
    if storage_class:
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), arguments)
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (*arguments, Global("torch", dtype)))


def write_saved(path: Path, root: Mapping[str, Any]) -> OutputFile:
    """Save nested dicts of tensors and plain values. One tensor under two keys is stored once."""
    keys: dict[Tensor, int] = {}

    def picklable(value: Any) -> Any:
        if isinstance(value, Tensor):
            return _rebuild(value, keys.setdefault(value, len(keys)))
        if isinstance(value, Mapping):
            return {key: picklable(item) for key, item in value.items()}
        return value

    contents: dict[str, bytes | Tensor] = {
        "data.pkl": dump(picklable(root)),
        "byteorder": b"little",
    }
    contents |= {f"data/{key}": tensor for tensor, key in keys.items()}
    contents["version"] = b"3\n"
    out = OutputFile(path)
    records = []
    for name, content in contents.items():
        record = _Record(f"archive/{name}".encode(), content, out.size)
        records.append(record)
        out.add(Custom(len(record.local_header()) + record.size, record.write))
    offset = out.size
    out.add(
        Custom(
            len(_directory(records, offset)),
            lambda stream: stream.write(_directory(records, offset)),
        )
    )
    return out
