"""A tensor in another storage type, made tile by tile as the writer asks, and what that cost in
accuracy.
"""

import math
import threading
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..calibration.encoding import relative
from ..checkpoint import Tensor
from ..checkpoint.names import with_alias
from ..checkpoint.sources import Computed, Source
from ..checkpoint.tensor import TILE
from ..errors import UnsupportedError
from ..quant import BF16, F16, F32, Array, BlockType, Bytes, CodedType, Floats, StorageType
from ..quant.streams import StreamType, stream_type

# A column that one text hardly used may matter in another. It gets this share of the median.
IMPORTANCE_FLOOR = 0.3


def method(source: StorageType, target: StorageType) -> str:
    """How one type becomes another: copy, repack, widen, narrow or quantise."""
    if source is target:
        return "copy"
    if isinstance(target, BlockType) and target.holds_codes_of(source):
        return "repack"
    if isinstance(target, CodedType):
        return "quantise"
    return "widen" if target is F32 and source.name != "f64" else "narrow"


def _overflowed(sums: Array) -> bool:
    """A value beyond a type's range comes back as infinity or, where a search overflowed, as next
    to nothing.
    """
    error, energy = sums
    return not np.isfinite(sums).all() or error > max(energy / 2, 1e12)


class Recoded(Source):
    def __init__(
        self,
        name: str,
        tensor: Tensor,
        target: StorageType,
        *,
        compiled: bool,
        importance: Array | None = None,
    ) -> None:
        self.count = tensor.source.count
        self._name = name
        self._tensor = tensor
        self._target = target
        self._compiled = compiled
        self._method = method(tensor.storage, target)
        self._importance = None
        if self._method == "quantise" and importance is not None:
            floor = IMPORTANCE_FLOOR * np.median(importance, axis=1, keepdims=True)
            self._importance = relative(importance + floor)  # [expert, column]
        self.divides_rows = (
            tensor.source.divides_rows and importance is None and TILE % tensor.storage.block == 0
        )
        # Squared errors and squared values. Arrays kept for each tile would pin the heap between
        # the large buffers.
        self._sums = np.zeros(2)
        self._summing = threading.Lock()

    @property
    def error(self) -> float:
        """The root mean square error, relative to the values' own."""
        error, energy = self._sums
        return math.sqrt(error / energy) if energy else 0.0

    def rows(self, start: int, stop: int) -> Bytes:
        stored = self._tensor.raw(start, stop)
        if self._importance is None:
            return self._recode(stored).reshape(stop - start, -1)
        experts = np.arange(start, stop) * len(self._importance) // self.count
        numbers, firsts = np.unique(experts, return_index=True)
        parts = map(self._recode, np.split(stored, firsts[1:]), self._importance[numbers])
        return np.concatenate(list(parts)).reshape(stop - start, -1)

    def span(self, row: int, start: int, stop: int) -> Bytes:
        source = self._tensor.storage
        target = self._target
        first, last = (
            source.bytes_for(place // target.size * target.block) for place in (start, stop)
        )
        return self._recode(self._tensor.source.span(row, first, last))[None]

    def _recode(self, stored: Bytes, importance: Floats | None = None) -> Bytes:
        source = self._tensor.storage
        target = self._target
        data = np.ascontiguousarray(stored).ravel()
        count = len(data) // source.size * source.block
        unit = math.lcm(source.block, target.block)
        out = np.empty(target.bytes_for(count), np.uint8)
        done = 0
        if self._compiled and self._method != "repack":
            done = self._with_kernel(out, data, count, importance)
        for first in range(done, count, step := max(1, TILE // unit) * unit):
            tile = data[source.bytes_for(first) : source.bytes_for(first + step)]
            encoded = self._with_numpy(tile[None], importance, first)
            out[target.bytes_for(first) : target.bytes_for(first + step)] = encoded
        return out

    def _count(self, sums: Array) -> None:
        with self._summing:
            self._sums += sums

    def _with_kernel(self, out: Bytes, data: Bytes, count: int, importance: Floats | None) -> int:
        """Returns how many weights it did. The last few, and any trouble, are left to NumPy."""
        from ..jit.kernels import encoders

        source = self._tensor.storage
        batch = encoders.batch_size(self._target)
        if batch is None:
            return 0
        count -= count % math.lcm(batch, source.block)
        if source not in (F32, F16, BF16):
            data = F32.encode(source.decode(data[None]))
            source = F32
        sums = encoders.encode(out, self._target, data, source, count, importance, is_final=True)
        if _overflowed(sums):
            return 0
        self._count(sums)
        return count

    def _with_numpy(self, tile: Bytes, importance: Floats | None, first: int) -> Bytes:
        """The tile starts at weight `first` of some rows."""
        source = self._tensor.storage
        target = self._target
        values = source.decode(tile)
        if (
            isinstance(source, BlockType)
            and isinstance(target, BlockType)
            and self._method == "repack"
        ):
            encoded = target.repack(tile, source)
        elif isinstance(target, CodedType) and importance is not None:
            own = importance.take(range(first, first + values.size), mode="wrap")
            encoded = target.encode(values, own, is_final=True)
        else:
            encoded = target.encode(values)
        return encoded if self._method == "widen" else self._measured(encoded, values)

    def _measured(self, encoded: Bytes, values: Array) -> Bytes:
        with np.errstate(all="ignore"):
            miss = self._target.decode(encoded) - values
            sums = np.array([np.square(x, dtype=np.float64).sum() for x in (miss, values)])
        if _overflowed(sums):
            raise self._refusal(values)
        self._count(sums)
        return encoded

    def _refusal(self, values: Array) -> UnsupportedError:
        name = with_alias(self._name, self._tensor)
        if not np.isfinite(values).all():
            return UnsupportedError(
                f"{name} holds NaN or infinity, so it cannot become {self._target}. "
                "The source is probably damaged: check it with `ggmlkit inspect --verify`."
            )
        return UnsupportedError(
            f"{name} holds values up to {np.abs(values).max():.3g}, beyond the range of "
            f"{self._target}. Give it a wider type, such as f32, with --outtype or --tensor-type."
        )


def recoded(
    name: str, old: Tensor, kind: StorageType, *, compiled: bool, importance: Array | None = None
) -> Tensor:
    if old.storage is kind:
        return old
    source = Recoded(name, old, kind, compiled=compiled, importance=importance)
    return Tensor(old.shape, kind, source, old.source_name)


def _centred(matrix: Tensor) -> Tensor | None:
    kind = matrix.storage
    if not isinstance(kind, StreamType) or kind.is_symmetric:
        return None
    for tile in [(0, 1), *matrix.tiles()]:
        _, d, m, *_ = kind.layout.unpack(matrix.raw(*tile))
        if not np.array_equal(m, d * -(1 << kind.code_bits - 1)):  # type: ignore[arg-type]
            return None
    symmetric = stream_type(kind.code_bits, kind.block, kind.scale_type, symmetric=True)

    def rows(start: int, stop: int) -> Bytes:
        blocks = matrix.raw(start, stop).reshape(-1, kind.size)
        return blocks[:, : symmetric.size].reshape(stop - start, -1)

    return replace(matrix, storage=symmetric, source=Computed(matrix.source.count, rows))


def without_idle_minimums(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of MLX's matrices whose minimums only centre their codes, as q4_0's and q8_0's do."""
    centred = {name: _centred(tensor) for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in centred.items() if tensor}
