"""The integer types of MLX and compressed-tensors: a stream of codes, and a scale for each group.

| codes, the lowest bits first | d | m, unless the codes are centred on zero |
"""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from .layout import Array, Bits, Blocks, Bytes, Field, Layout
from .search import centred, stretches, with_minimum
from .storage import BlockType, StorageType
from .table import BF16, integer_type

GROUPS = (128, 64, 32)


def _place(bits: int, bit: int, index: Array) -> tuple[Array, Array]:
    place = index * bits + bit
    return place // 8, place % 8


def _stream(bits: int, *, symmetric: bool) -> Field:
    """Codes that may cross from one byte to the next are described a bit at a time."""
    width = 1 if 8 % bits else bits
    parts = (Bits("q", width, partial(_place, bits, low), low) for low in range(0, bits, width))
    return Field(tuple(parts), symmetric << bits - 1, is_unsigned=not symmetric)


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamType(BlockType):
    scale_type: StorageType

    @property
    def is_symmetric(self) -> bool:
        return "m" not in self.layout.areas

    @property
    def code_bits(self) -> int:
        return self.layout.codes.width

    def holds_codes_of(self, other: StorageType) -> bool:
        """A minimum can stand for a bias, and a K type's two levels of scales multiply out."""
        if not isinstance(other, BlockType) or other.layout.codebook:
            return False
        if self.is_symmetric and "m" in other.layout.areas:
            return False
        return other.layout.group % self.block == 0 and other.layout.codes.width <= self.code_bits

    def repack(self, rows: Bytes, source: BlockType) -> Bytes:
        old = source.layout.unpack(rows)
        least = 0 if self.is_symmetric else source.layout.codes.least
        d = old.d if old.scales is None else old.d * old.scales
        m = old._replace(codes=np.full(d.shape, least, np.float32)).values()
        copies = source.layout.group // self.block
        codes = (old.codes.astype(np.int16) - least).reshape(-1, 1, self.block)
        with np.errstate(all="ignore"):
            packed = self.layout.pack(Blocks(codes, d.repeat(copies), m.repeat(copies)))
        return packed.reshape(len(rows), -1)


@cache
def stream_type(bits: int, group: int, scale_type: StorageType, *, symmetric: bool) -> StreamType:
    floats = dict.fromkeys("d" if symmetric else "dm", scale_type.size)
    codes = _stream(bits, symmetric=symmetric)
    areas = {"q": group * bits // 8, **floats}
    layout = Layout(group, group, areas, codes, has_brain_floats=scale_type is BF16)
    half = 1 << bits - 1
    if symmetric:
        tries = stretches(-1.5, 1.5, 13)
        fit = partial(centred, nearest=layout.nearest, half=-codes.least, stretches=tries)
    else:
        fit = partial(with_minimum, top=2 * half - 1, stretches=stretches(-0.6, 1.8, 9))
    search = partial(fit, steps=0, as_stored=layout.as_stored)
    name = f"int{bits}" + "_offset" * (not symmetric)
    return StreamType(
        name, group, layout.size, f"g{group}-{scale_type}",
        layout=layout, rule=search, search=search, scale_type=scale_type,
    )  # fmt: skip


def smaller_blocks(storage: StorageType) -> list[BlockType]:
    """Types that hold another library's codes and scales exactly, the largest blocks first."""
    if not (isinstance(storage, BlockType) and storage.name.startswith("int")):
        return []
    bits = storage.layout.codes.width
    kind = partial(integer_type, symmetric="m" not in storage.layout.areas)
    blocks = [block for block in GROUPS if block < storage.block]
    if isinstance(storage, StreamType):
        symmetric = storage.is_symmetric
        return [stream_type(bits, each, storage.scale_type, symmetric=symmetric) for each in blocks]
    return [kind(bits, block) for block in blocks]
