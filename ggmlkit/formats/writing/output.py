"""A file to be written, as a list of pieces whose sizes are known before any weight is read."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ...checkpoint import Tensor
from ...quant import Bytes
from ...quant.nan import holds_nan

WEIGHTS_PER_WRITE = 1 << 20
HUGE_PAGE = 1 << 21


def _as_array(data: bytes) -> Bytes:
    return np.frombuffer(data, np.uint8)


@dataclass
class Stream:
    file: BinaryIO
    workers: Executor
    depth: int  # tiles that are computed ahead, which bounds the memory
    advance: Callable[[int], object]  # told the position in the file after each tile
    with_nan: set[str]  # gains the names of the tensors that hold any

    def _read(self, tensor: Tensor, piece: Callable[[], Bytes]) -> Bytes:
        data = np.ascontiguousarray(piece())
        if holds_nan(tensor.storage, data):
            self.with_nan.add(tensor.source_name or "a tensor")
        return data

    def _readers(self, parts: Iterable[bytes | Tensor]) -> Iterator[Callable[[], Bytes]]:
        for part in parts:
            if isinstance(part, Tensor):
                yield from (
                    partial(self._read, part, tile) for tile in part.pieces(WEIGHTS_PER_WRITE)
                )
            elif part:
                yield partial(_as_array, part)

    def tiles(self, *parts: bytes | Tensor) -> Iterator[Bytes]:
        """Their bytes in order. Workers run ahead from one tensor into the next."""
        readers = self._readers(parts)
        ahead: deque[Future[Bytes]] = deque()
        while True:
            for read in islice(readers, self.depth - len(ahead)):
                ahead.append(self.workers.submit(read))
            if not ahead:
                return
            yield ahead.popleft().result()
            self.advance(self.file.tell())

    def write(self, *pieces: "Piece") -> None:
        waiting: list[bytes | Tensor] = []
        for piece in pieces:
            if isinstance(piece, Custom):
                self._write_tiles(waiting)
                piece.write(self)
                waiting = []
            else:
                waiting.append(piece)
        self._write_tiles(waiting)

    def _write_tiles(self, parts: Sequence[bytes | Tensor]) -> None:
        for tile in self.tiles(*parts):
            self._write_in_pages(tile.ravel().data)

    def _write_in_pages(self, data: memoryview) -> None:
        """Linux caches a file in the sizes of its writes, so whole huge pages make the model run
        faster at once.
        """
        while len(data) >= (room := HUGE_PAGE - self.file.tell() % HUGE_PAGE):
            self.file.write(data[:room])
            self.file.flush()
            data = data[room:]
        self.file.write(data)


class Custom(NamedTuple):
    """A piece that writes itself."""

    nbytes: int
    write: Callable[[Stream], object]


Piece = bytes | Tensor | Custom


def _write_planes(matrix: Tensor, sizes: Sequence[int], stream: Stream) -> None:
    blocks = matrix.size // matrix.storage.block
    starts = list(accumulate(sizes, initial=0))
    places = [stream.file.tell() + blocks * start for start in starts]
    for tile in stream.tiles(matrix):
        for index, area in enumerate(np.hsplit(tile.reshape(-1, starts[-1]), starts[1:-1])):
            stream.file.seek(places[index])
            places[index] += stream.file.write(area.tobytes())
    stream.file.seek(places[-1])


def in_planes(matrix: Tensor, sizes: Sequence[int]) -> Custom:
    """Each area of its blocks, of those sizes, after all of the one before. They are made once."""
    return Custom(matrix.nbytes, partial(_write_planes, matrix, sizes))


class OutputFile:
    def __init__(
        self, path: Path, *pieces: Piece, shared: bool = False, supersedes: str = ""
    ) -> None:
        self.path = path
        # A pattern for the names beside it that can only be the rest of an earlier such output.
        self.supersedes = supersedes
        self.shared = shared  # other models may use it too, so an identical one is left alone
        self.pieces: list[Piece] = []
        self.size = 0
        self.add(*pieces)

    def add(self, *pieces: Piece) -> None:
        self.pieces += pieces
        self.size += sum(
            len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces
        )

    @property
    def content(self) -> bytes:
        """Of a file that holds no tensors."""
        return b"".join(piece for piece in self.pieces if isinstance(piece, bytes))

    @property
    def has_tensors(self) -> bool:
        return not all(isinstance(piece, bytes) for piece in self.pieces)

    def align(self, boundary: int) -> None:
        self.add(bytes(-self.size % boundary))


def balanced(tensors: Sequence[tuple[str, Tensor]], count: int) -> list[dict[str, Tensor]]:
    """Whole tensors, in order, in `count` shards of similar size, none of them empty."""
    shards: list[dict[str, Tensor]] = [{}]
    total = sum(tensor.nbytes for _, tensor in tensors)
    done = 0
    for index, (name, tensor) in enumerate(tensors):
        full = done + tensor.nbytes / 2 > total * len(shards) / count
        if (
            shards[-1]
            and len(shards) < count
            and (full or len(tensors) - index <= count - len(shards))
        ):
            shards.append({})
        shards[-1][name] = tensor
        done += tensor.nbytes
    return shards
