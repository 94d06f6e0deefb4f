"""A lazy tensor: a shape, a storage type and a source of rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from ..errors import DamagedError, UsageError
from ..quant import F32, PLAIN, Array, Bytes, StorageType
from .files import File
from .sources import Computed, Joined, Source, Stored, Window

TILE = 1 << 18  # weights decoded at a time: 1 MB of float32, which stays in the cache
MAX_DIMENSIONS = 16
MAX_WEIGHTS = 1 << 44
_BY_DTYPE = {getattr(kind, "dtype", None): kind for kind in PLAIN.values()}


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """Dimensions are in NumPy's order. A row is the last axis, and all other axes count rows."""

    shape: tuple[int, ...]
    storage: StorageType = field(repr=False)
    source: Source = field(repr=False)
    source_name: str = ""
    # Where the file needs fewer than `nbytes`.
    file_bytes: int | None = field(default=None, repr=False)

    @classmethod
    def stored(
        cls, file: File, offset: int, shape: Sequence[int], storage: StorageType, name: str
    ) -> "Tensor":
        """The tensor whose rows lie back to back at `offset`. It must fit in the file."""
        check_shape(file, shape, name)
        *leading, width = shape or (1,)
        if width % storage.block:
            raise file.damaged(
                f"the rows of {name} have {width} weights, which is not whole {storage} blocks"
            )
        source = Stored(file, offset, math.prod(leading), storage.bytes_for(width))
        file.require(offset + source.count * source.row_bytes, name)
        return cls(tuple(shape), storage, source, name)

    @classmethod
    def of(cls, values: ArrayLike, name: str = "") -> "Tensor":
        """A copy of an array.

        Doubles become float32, since they are mostly NumPy's default at work.
        """
        array = np.asarray(values)
        storage = F32 if array.dtype == np.float64 else _BY_DTYPE.get(array.dtype.newbyteorder("="))
        if storage is None:
            raise UsageError(
                f"{name} has dtype {array.dtype}. Give an array of floats, integers or booleans."
            )
        *leading, width = array.shape or (1,)
        rows = storage.encode(array.reshape(math.prod(leading), width)).copy()
        return cls(
            array.shape, storage, Computed(len(rows), lambda start, stop: rows[start:stop]), name
        )

    @classmethod
    def join(cls, parts: Sequence["Tensor"], axis: int) -> "Tensor":
        """One matrix from its parts, split by rows (axis 0) or columns (axis 1)."""
        first = parts[0]
        if len(parts) == 1:
            return first
        if any(len(p.shape) != 2 or p.storage is not first.storage for p in parts) or (
            len({p.shape[1 - axis] for p in parts}) > 1
        ):
            found = ", ".join(f"{p.type} {list(p.shape)}" for p in parts)
            raise DamagedError(
                f"the parts of {first.source_name} do not fit together: {found}. "
                "Take all from one save of the model."
            )
        lengths = [part.shape[axis] for part in parts]
        shape = (sum(lengths), first.width) if axis == 0 else (first.shape[0], sum(lengths))
        return replace(
            first, shape=shape, source=Joined([p.source for p in parts], lengths, axis, shape[0])
        )

    @property
    def type(self) -> str:
        return self.storage.name

    @property
    def width(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.storage.bytes_for(self.size)

    def tiles(self, weights: int = TILE) -> Iterator[tuple[int, int]]:
        """Row ranges of about that many weights, which together cover the tensor."""
        count = self.source.count if self.width else 0
        step = max(1, weights // max(1, self.width))
        return ((start, min(start + step, count)) for start in range(0, count, step))

    def pieces(self, weights: int = TILE) -> Iterator[Callable[[], Bytes]]:
        """What gives its bytes, in order.

        They are `tiles`, unless a single row is longer than that.
        """
        if self.width <= weights or weights % self.storage.block or not self.storage.size:
            yield from (partial(self.raw, *tile) for tile in self.tiles(weights))
            return
        size = self.storage.bytes_for(self.width)
        step = self.storage.bytes_for(weights)
        for row in range(self.source.count):
            if self.source.divides_rows:
                source = self.source
                index = row
            else:
                source = _held_row(self.source, row)
                index = 0
            yield from (
                partial(source.span, index, start, min(start + step, size))
                for start in range(0, size, step)
            )

    def decoded_pieces(self) -> Iterator[Array]:
        return (self.storage.decode(piece()) for piece in self.pieces())

    def raw(self, start: int, stop: int) -> Bytes:
        return self.source.rows(start, stop)

    def rows(self, start: int, stop: int) -> Array:
        return self.storage.decode(self.raw(start, stop))

    def take(self, indices: Sequence[int]) -> Array:
        return self.storage.decode(self.source.take(indices))

    def numpy(self) -> Array:
        """A new float32 array of the values. Integer, bool and float64 tensors keep their dtype."""
        dtype = self.storage.decode(np.zeros((1, self.storage.size), np.uint8)).dtype
        values = np.empty((self.source.count, self.width), dtype)
        for start, stop in self.tiles():
            values[start:stop] = self.rows(start, stop)
        return values.reshape(self.shape)

    def same_bytes(self, other: "Tensor") -> bool:
        if self.shape != other.shape or self.storage is not other.storage:
            return False
        # Then a sample has to do.
        is_remote = isinstance(self.source, Stored) and self.source.file.is_remote
        tiles = islice(self.tiles(), 1 if is_remote else None)
        return self.source is other.source or all(
            np.array_equal(self.raw(*tile), other.raw(*tile)) for tile in tiles
        )

    def part(self, axis: int, index: int, parts: int) -> "Tensor":
        """One of `parts` equal slices of a matrix."""
        rows, width = self.shape
        if axis == 0:
            window = Window(self.source, index * rows // parts, rows // parts, slice(None))
            return replace(self, shape=(rows // parts, width), source=window)
        size = self.storage.bytes_for(width // parts)
        window = Window(self.source, 0, rows, slice(index * size, (index + 1) * size))
        return replace(self, shape=(rows, width // parts), source=window)


def _held_row(source: Source, row: int) -> Source:
    data = source.rows(row, row + 1)
    return Computed(1, lambda start, stop: data)


def check_shape(file: File, shape: Sequence[int], name: str) -> None:
    sound = len(shape) <= MAX_DIMENSIONS and all(
        type(length) is int and length >= 0 for length in shape
    )
    if not sound or math.prod(max(length, 1) for length in shape) > MAX_WEIGHTS:
        raise file.damaged(f"{name} has an impossible shape")
