"""A calibration's finished steps, in a folder beside its output.

A record appears whole or not at all, and has checksums. One that is missing or damaged is computed
again, and gives the same values.
"""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from ..errors import Error
from ..quant import Array, Bytes

Record = dict[str, Array]
PREFIX = "ggmlkit-"  # of every file, so that nobody else's is ever deleted
SNAPSHOT = "snapshot"
SNAPSHOT_SECONDS = 60.0  # less work is done again, as its values would take long to write
READ_AT_ONCE = 1 << 24


class Saved:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        """`fingerprint` stands for all that the results depend on."""
        self.folder = folder
        self._prefix = f"{PREFIX}{fingerprint}-"
        self._last_snapshot = time.monotonic()

    def part(self, name: str) -> "Saved":
        """The records of one phase."""
        part = copy(self)
        part._prefix += f"{name}-"
        part._last_snapshot = time.monotonic()
        return part

    def _files(self) -> list[Path]:
        return list(self.folder.glob(f"{PREFIX}*-*"))

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self._files())

    def drop_others(self) -> bool:
        """Delete what other inputs or options have left. Returns whether there was any."""
        others = [file for file in self._files() if not file.name.startswith(self._prefix)]
        for file in others:
            file.unlink()
        return bool(others)

    def drop(self) -> None:
        for file in self._files():
            if file.name.startswith(self._prefix):
                file.unlink()

    def _path(self, name: object) -> Path:
        return self.folder / f"{self._prefix}{name}"

    @contextmanager
    def _writing(self, name: object) -> Iterator[Path]:
        unfinished = self._path(f"{name}.part")
        try:
            yield unfinished
            unfinished.replace(self._path(name))
        except OSError as error:
            raise Error(
                f"cannot save the calibration in {self.folder}: {error.strerror}. Make room."
            ) from None
        finally:
            unfinished.unlink(missing_ok=True)

    def save(self, name: object, record: Mapping[str, Array]) -> None:
        with self._writing(f"{name}.npz") as path, path.open("wb") as file:
            np.savez(file, allow_pickle=False, **record)

    def entries(self, name: object) -> Iterator[tuple[str, Array]]:
        """Of a record that it has, one at a time."""
        with self._path(f"{name}.npz").open("rb") as file, np.load(file) as record:
            yield from record.items()

    def has(self, name: object) -> bool:
        with suppress(OSError, BadZipFile), ZipFile(self._path(f"{name}.npz")) as record:
            return record.testzip() is None
        return False

    def load(self, name: object) -> Record:
        """Empty if there is none."""
        return dict(self.entries(name)) if self.has(name) else {}

    def cached(self, name: object, compute: Callable[[], Record]) -> Record:
        record = self.load(name)
        if not record:
            record = compute()
            self.save(name, record)
        return record

    def snapshot(self, record: Mapping[str, Array]) -> None:
        """Large values from which the work could go on. Each takes the place of the last."""
        if time.monotonic() - self._last_snapshot >= SNAPSHOT_SECONDS:
            self.save(SNAPSHOT, record)
            self._last_snapshot = time.monotonic()

    def save_rows(self, name: object, parts: Iterable[Bytes]) -> int:
        """Returns their checksum, which is for a record to keep."""
        checksum = 0
        with self._writing(f"{name}.rows") as path, path.open("wb") as file:
            for rows in parts:
                file.write(rows.data)
                checksum = zlib.crc32(rows.data, checksum)
        return checksum

    def has_rows(self, name: object, checksum: int) -> bool:
        found = 0
        with suppress(OSError), self._path(f"{name}.rows").open("rb") as file:
            for data in iter(lambda: file.read(READ_AT_ONCE), b""):
                found = zlib.crc32(data, found)
            return found == checksum
        return False

    def rows(self, name: object, row_bytes: int, start: int, stop: int) -> Bytes:
        """They are read and not mapped, or each matrix would keep a file open."""
        path = self._path(f"{name}.rows")
        data = np.fromfile(path, np.uint8, (stop - start) * row_bytes, offset=start * row_bytes)
        return data.reshape(stop - start, row_bytes)
