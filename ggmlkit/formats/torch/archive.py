"""The zip around a torch file.

Stored records are used in place; deflated ones go to a temporary file.
"""

import io
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from ...checkpoint import File, Range
from ...checkpoint.files import map_stream
from ...errors import DamagedError, UnsupportedError
from ..reading.cursor import MAX_TENSORS, Cursor
from ..reading.impostors import zipped

MAGIC = b"PK\x03\x04"
# Weights hardly compress; bombs do.
INFLATION_RATIO = 100
INFLATION_ALLOWANCE = 1 << 28
CHUNK = 1 << 22


class _Reader(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self.position, self.file.size)[whence]
        if position < 0:
            raise OSError("before the start of the file")
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start = min(self.position, self.file.size)
        self.position = self.file.size if size < 0 else min(self.file.size, start + size)
        return self.file.array(start, self.position - start).tobytes()


class Archive:
    def __init__(self, file: File) -> None:
        self.file = file
        try:
            self._zip = zipfile.ZipFile(_Reader(file))
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError, struct.error):
            raise DamagedError(
                f"{file.path} is cut short or damaged: it is a zip archive of {file.size:,} bytes "
                "with no readable directory at its end. Download it again."
            ) from None
        entries = {entry.filename: entry for entry in self._zip.infolist()}
        pickles = [name for name in entries if name.endswith("/data.pkl")]
        if not pickles:
            raise zipped(file)
        folder = min(pickles, key=len).removesuffix("data.pkl")
        self._entries = {
            name.removeprefix(folder): entry
            for name, entry in entries.items()
            if name.startswith(folder)
        }
        Cursor(file, what="the zip directory").limited(len(entries), MAX_TENSORS, "records")
        if "constants.pkl" in self._entries:
            raise UnsupportedError(
                f"{file.path} is a TorchScript program, not a checkpoint. "
                "Save its state_dict() with torch.save."
            )
        self._inflated = self._inflate()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def record(self, name: str) -> Range:
        if name not in self._entries:
            raise self.file.damaged(f"its archive lacks the record {name}")
        if name in self._inflated:
            return self._inflated[name]
        entry = self._entries[name]
        cursor = Cursor(self.file, max(0, entry.header_offset), f"the record {name}")
        magic, name_length, extra_length = cursor.unpack("4s22xHH")
        if magic != MAGIC:
            raise self.file.damaged(f"the record {name} is not where the directory says")
        start = cursor.position + name_length + extra_length
        self.file.require(start + entry.file_size, cursor.what)
        return Range(self.file, start, entry.file_size)

    def check_crcs(self) -> None:
        for name, entry in self._entries.items():
            file, start, size = self.record(name)
            crc = 0
            for offset in range(0, size, CHUNK):
                crc = zlib.crc32(file.array(start + offset, min(CHUNK, size - offset)).data, crc)
            if entry.CRC not in (crc, 0):  # torch can be told to write no checksums
                raise self.file.damaged(f"the record {name} fails its CRC check")

    def _inflate(self) -> dict[str, Range]:
        packed = {
            name: entry
            for name, entry in self._entries.items()
            if entry.compress_type != zipfile.ZIP_STORED
        }
        if not packed:
            return {}
        total = sum(entry.file_size for entry in packed.values())
        if total > INFLATION_ALLOWANCE + INFLATION_RATIO * self.file.size:
            raise self.file.damaged(f"its {self.file.size:,} bytes claim to inflate to {total:,}")
        spans = {}
        with tempfile.TemporaryFile() as scratch:
            for name, entry in packed.items():
                start = scratch.tell()
                with self._opened(entry) as record:
                    while chunk := record.read(CHUNK):
                        scratch.write(chunk)
                spans[name] = (start, scratch.tell() - start)
                scratch.write(bytes(-scratch.tell() % 64))
            scratch.flush()
            inflated = File(self.file.paths, [map_stream(scratch)])
        return {name: Range(inflated, *span) for name, span in spans.items()}

    @contextmanager
    def _opened(self, entry: zipfile.ZipInfo) -> Iterator[io.BufferedIOBase]:
        if entry.compress_type != zipfile.ZIP_DEFLATED or entry.header_offset < 0:
            raise self.file.damaged(
                f"the record {entry.filename} is compressed in a way that torch cannot read"
            )
        try:
            with self._zip.open(entry) as record:
                yield record  # type: ignore[misc]
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise self.file.damaged(
                f"the record {entry.filename} cannot be inflated ({error})"
            ) from None
