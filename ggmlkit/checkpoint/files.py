"""Read-only, memory-mapped bytes, with every access checked against the size."""

import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple, Protocol
from weakref import WeakSet

import numpy as np

from ..errors import CutShortError, DamagedError, Error
from ..quant import Bytes


class Slice(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Bytes: ...


_stand_ins: dict[Path, Slice] = {}
_mappings: WeakSet[mmap.mmap] = WeakSet()


@contextmanager
def standing_in(remote: Mapping[Path, Slice]) -> Iterator[None]:
    """For the time being, these paths open as bytes that lie elsewhere.

    So every reader works on a hub's files.
    """
    _stand_ins.update(remote)
    try:
        yield
    finally:
        for path in remote:
            del _stand_ins[path]


class File:
    """One file, or several byte slices of one, seen as a whole."""

    def __init__(self, paths: Sequence[Path], slices: Sequence[Slice]) -> None:
        self.paths = tuple(paths)
        self.path = self.paths[0]
        self._slices = slices
        self.size = sum(map(len, slices))

    @classmethod
    def open(cls, *paths: Path) -> "File":
        slices: list[Slice] = []
        for path in paths:
            if path.exists() and not path.is_file():  # opening a pipe could block for ever
                raise Error(f"{path} is not a regular file. Give the path of a file on disk.")
            try:
                with path.open("rb") as stream:
                    slices.append(_stand_ins[path] if path in _stand_ins else map_stream(stream))
            except OSError as error:
                raise Error(f"cannot open {path}: {error.strerror}. Check the path.") from None
        return cls(paths, slices)

    @property
    def is_remote(self) -> bool:
        return self.path in _stand_ins

    @property
    def is_one_mapping(self) -> bool:
        """Then a view of any part costs nothing."""
        return len(self._slices) == 1 and isinstance(self._slices[0], np.ndarray)

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise CutShortError(
                f"{self.paths[-1]} is cut short: {what} needs bytes up to {end:,} "
                f"but the file has {self.size:,}. Download it again."
            )

    def damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.path} is damaged: {cause}. Take a sound copy.")

    def array(self, start: int, size: int, what: str = "its data") -> Bytes:
        """A view of the mapping; a copy only where the range crosses from one slice to the next."""
        self.require(start + size, what)
        pieces = []
        for piece in self._slices:
            if start < len(piece) and start + size > 0:
                pieces.append(piece[max(start, 0) : start + size])
            start -= len(piece)
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, np.uint8), *pieces])

    def head(self, size: int) -> bytes:
        """Up to `size` bytes from the start."""
        return self.array(0, min(size, self.size)).tobytes()


def map_stream(stream: IO[bytes]) -> Bytes:
    if os.fstat(stream.fileno()).st_size == 0:
        return np.empty(0, np.uint8)
    mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    _mappings.add(mapping)
    return np.frombuffer(mapping, np.uint8)


def drop_mapped_pages() -> None:
    """What was read of any file leaves this process's memory, and is read again when needed."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for mapping in _mappings.copy():
            mapping.madvise(mmap.MADV_DONTNEED)


def prefer_huge_pages(array: Bytes) -> None:
    """Ask that the file behind an array be read into huge pages, where there are any.

    Decoding gains about 7%.
    """
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if (
        isinstance(owner, memoryview)
        and isinstance(owner.obj, mmap.mmap)
        and hasattr(mmap, "MADV_HUGEPAGE")
    ):
        with suppress(OSError):
            owner.obj.madvise(mmap.MADV_HUGEPAGE)


class Range(NamedTuple):
    file: File
    start: int
    size: int
