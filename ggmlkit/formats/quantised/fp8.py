"""FP8, and bytes with scales: a matrix in its own orientation, with a scale for all of it, each row
or each block.
"""

import math
import re
from dataclasses import dataclass

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.sources import Source
from ...quant import F32, Array, Bytes, decoded_type
from ..reading.documents import Document
from . import nvfp4
from .parts import NotRead, Parts, integers

# For runtimes that round activations and the cache too. The weights do not depend on them.
_OF_ACTIVATIONS = (
    ".input_scale", ".input_scale_ub", ".input_zero_point", ".output_scale", "activation_scale",
    ".k_scale", ".v_scale", ".kv_scale", ".q_scale",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class _Grid:
    """Scales or zeros, each for a block of a matrix. A large model has tens of thousands."""

    tensor: Tensor
    rows: int  # of the matrix
    height: int  # of a block
    group: int  # and its columns
    across: int  # blocks

    @classmethod
    def of(cls, parts: Parts, tensor: Tensor, shape: tuple[int, ...], block: list[int]) -> "_Grid":
        *leading, rows, width = shape
        each = tensor.size // math.prod(leading)
        down, across = tensor.shape[-2:] if len(tensor.shape) == len(shape) else (each, 1)
        is_block = len(block) == 2 and min(block) > 0
        is_stated = is_block and (down, across) == (-(-rows // block[0]), -(-width // block[1]))
        parts.require(down * across * math.prod(leading) == tensor.size, tensor.source_name)
        parts.require(is_stated or rows % down == width % across == 0, tensor.source_name)
        height, group = block if is_stated else (rows // down, width // across)
        return cls(tensor, rows, height, group, across)

    def by_row(self, start: int, stop: int) -> Array:
        matrix, row = np.divmod(np.arange(start, stop), self.rows)
        down = -(-self.rows // self.height)
        values = self.tensor.rows(0, self.tensor.source.count).reshape(-1, down, self.across)
        found: Array = values[matrix, row // self.height]
        return found

    def by_weight(self, start: int, stop: int, width: int) -> Array:
        return self.by_row(start, stop).repeat(self.group, axis=1)[:, :width]


@dataclass(eq=False, slots=True)
class _Dequantised(Source):
    codes: Tensor
    scales: _Grid
    zeros: _Grid | None
    count: int

    def rows(self, start: int, stop: int) -> Bytes:
        values = self.codes.rows(start, stop).astype(np.float32, copy=False)
        if self.zeros:
            values -= self.zeros.by_weight(start, stop, self.codes.width)
        values *= self.scales.by_weight(start, stop, self.codes.width)
        return F32.encode(values)


def _scaled(parts: Parts, name: str, scale_name: str, block: list[int]) -> Tensor:
    codes = parts.take(name, "f8_e4m3", "f8_e5m2", "i8", dimensions=(2, 3))
    scales = _Grid.of(parts, parts.take(scale_name), codes.shape, block)
    zeros = None
    if f"{name}_zero_point" in parts.tensors:
        zeros = _Grid.of(parts, parts.take(f"{name}_zero_point", codes.type), codes.shape, block)
    if codes.type == "i8" and zeros is None:
        return integers(codes.shape, 8, codes.rows, scales.by_row, None, scales.group)
    storage = decoded_type("int8" if codes.type == "i8" else "fp8", 8)
    return Tensor(codes.shape, storage, _Dequantised(codes, scales, zeros, codes.source.count))


def read_scaled(parts: Parts, block: list[int]) -> None:
    """In spite of its name, scale_inv multiplies."""
    parts.drop(*_OF_ACTIVATIONS)
    for ending in ("_scale_inv", "_scale"):
        for name in parts.stems(ending):
            if name in parts.tensors and parts.tensors[name].storage.size == 1:
                parts.put(name, _scaled(parts, name, name + ending, block))
    bare = [name for name, tensor in parts.tensors.items() if tensor.type.startswith("f8")]
    if bare:
        raise parts.fault(f"{bare[0]} has no scale")


def read_fp8(parts: Parts, settings: Document) -> None:
    read_scaled(parts, settings.items("weight_block_size", int))


def read_modelopt(parts: Parts, settings: Document) -> None:
    """NVIDIA's tool, whose folders may mix NVFP4 and FP8."""
    algorithm = settings.get("quant_algo", "NVFP4")
    if not re.fullmatch("(W4A16_)?NVFP4|FP8.*|MIXED_PRECISION", algorithm):
        raise NotRead(f"by modelopt to {algorithm:.20}, and ggmlkit reads its NVFP4 and FP8")
    nvfp4.read_modelopt(parts)
    read_scaled(parts, [])
