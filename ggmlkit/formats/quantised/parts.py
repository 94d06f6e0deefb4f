"""A folder's tensors while a reader puts its matrices together."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.sources import Computed
from ...quant import F32, Array, decoded_type, integer_type
from ...quant.layout import Blocks

Rows = Callable[[int, int], Array]  # from a range of rows
LARGEST_BLOCK = 128


class NotRead(Exception):
    """Says how the folder was quantised."""


def unpack_bits(words: Array, bits: int) -> Array:
    """Each row is a stream of numbers of that many bits, the lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        pieces = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(pieces, axis=-1).reshape(len(data), -1)
    stream = np.unpackbits(data, axis=1, bitorder="little")
    numbers = stream[:, : stream.shape[1] // bits * bits].reshape(len(data), -1, bits)
    return np.packbits(numbers, axis=2, bitorder="little")[..., 0]


def floats(shape: tuple[int, ...], name: str, bits: float, values: Rows) -> Tensor:
    """A matrix whose codes fit no layout."""
    source = Computed(math.prod(shape[:-1]), lambda start, stop: F32.encode(values(start, stop)))
    return Tensor(shape, decoded_type(name, bits), source)


def integers(
    shape: tuple[int, ...], bits: int, codes: Rows, scales: Rows, minimums: Rows | None, group: int
) -> Tensor:
    """value = scale * code + minimum, for each group of a row.

    Codes count from 0, or without minimums are signed.
    """
    width = shape[-1]
    block = math.gcd(group, width, LARGEST_BLOCK)

    def spread(rows: Rows, start: int, stop: int, step: int) -> Array:
        return rows(start, stop).astype(np.float32)[:, np.arange(0, width, step) // group]

    def values(start: int, stop: int) -> Array:
        scaled: Array = codes(start, stop) * spread(scales, start, stop, 1)
        return scaled + spread(minimums, start, stop, 1) if minimums else scaled

    if block < 32:
        return floats(shape, f"int{bits}", bits, values)
    kind = integer_type(bits, block, symmetric=minimums is None)

    def rows(start: int, stop: int) -> Array:
        numbers = codes(start, stop).astype(np.int16)
        d = spread(scales, start, stop, block)
        m = None
        if minimums:
            m = spread(minimums, start, stop, block)
            if bits > 4:
                numbers = numbers - 128
                m = m + 128 * d
            else:
                numbers = numbers
                m = m
        blocks = Blocks(numbers.reshape(-1, 1, block), d, m)
        return kind.layout.pack(blocks).reshape(stop - start, -1)

    return Tensor(shape, kind, Computed(math.prod(shape[:-1]), rows))


class Parts:
    def __init__(self, tensors: Mapping[str, Tensor], readings: Sequence[str]) -> None:
        self.readings = readings
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self.tensors = dict(tensors)
        self._taken = 0

    def stems(self, ending: str) -> list[str]:
        return [name.removesuffix(ending) for name in self.tensors if name.endswith(ending)]

    def fault(self, cause: str) -> NotRead:
        return NotRead(f"in a way that its tensors do not bear out: {cause}")

    def take(self, name: str, *types: str, dimensions: tuple[int, ...] = ()) -> Tensor:
        """`types` are those that it may have. With none, it must hold floats."""
        if name not in self.tensors:
            raise self.fault(f"it lacks {name}")
        tensor = self.tensors.pop(name)
        sound = tensor.type in types if types else tensor.storage.is_float
        if not (sound and tensor.size) or (dimensions and len(tensor.shape) not in dimensions):
            raise self.fault(f"{name} is {tensor.type} {list(tensor.shape)}")
        self._taken += tensor.nbytes
        return tensor

    def require(self, sound: bool, stem: str) -> None:
        if not sound:
            raise self.fault(f"the shapes of {stem}'s tensors do not fit together")

    def drop(self, *endings: str) -> None:
        self.tensors = {
            name: tensor for name, tensor in self.tensors.items() if not name.endswith(endings)
        }

    def put(self, name: str, matrix: Tensor) -> None:
        """In place of all that was taken since the last."""
        self.tensors[name] = replace(matrix, source_name=name, file_bytes=self._taken)
        self._taken = 0
