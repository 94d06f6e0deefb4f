"""FP8 and compressed-tensors: a matrix in its own orientation, with a scale for all of it, each row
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
from .gptq import with_zeros
from .parts import NotRead, Parts, integers, unpack_bits

_FORMATS = (
    "pack-quantized",
    "nvfp4-pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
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


def _read_scaled(parts: Parts, block: list[int]) -> None:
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
    _read_scaled(parts, settings.items("weight_block_size", int))


def read_modelopt(parts: Parts, settings: Document) -> None:
    """NVIDIA's tool, whose folders may mix NVFP4 and FP8."""
    algorithm = settings.get("quant_algo", "NVFP4")
    if not re.fullmatch("(W4A16_)?NVFP4|FP8.*|MIXED_PRECISION", algorithm):
        raise NotRead(f"by modelopt to {algorithm:.20}, and ggmlkit reads its NVFP4 and FP8")
    nvfp4.read_modelopt(parts)
    _read_scaled(parts, [])


def _packed(parts: Parts, name: str, widths: set[int]) -> Tensor:
    """Codes and zeros are stored with half their range added. Zeros are packed down the columns."""
    packed = parts.take(f"{name}_packed", "i32", dimensions=(2,))
    scales = parts.take(f"{name}_scale", dimensions=(2,))
    shape = tuple(parts.take(f"{name}_shape", "i64", "i32").numpy().ravel()[:3].tolist())
    parts.require(len(shape) == 2 and shape[0] == packed.shape[0] == scales.shape[0], name)
    fitting = [
        bits for bits in widths if 0 < bits <= 8 and -(-shape[1] * bits // 32) == packed.width
    ]
    parts.require(len(fitting) == 1, name)
    bits = fitting[0]
    groups = np.arange(shape[1]) // -(-shape[1] // scales.width)
    if f"{name}_g_idx" in parts.tensors:
        groups = parts.take(f"{name}_g_idx", "i32", "i64").numpy()
    else:
        parts.require(shape[1] % scales.width == 0, name)
    parts.require(
        groups.shape == shape[1:] and groups.min() >= 0 and groups.max() < scales.width, name
    )
    stored = None
    if f"{name}_zero_point" in parts.tensors:
        stored = parts.take(f"{name}_zero_point", "i32")
    parts.require(stored is None or stored.shape == (-(-shape[0] * bits // 32), scales.width), name)

    def zeros(start: int, stop: int) -> Array:
        assert stored
        return unpack_bits(stored.numpy().T, bits).T[start:stop]

    def codes(start: int, stop: int) -> Array:
        return unpack_bits(packed.raw(start, stop), bits)[:, : shape[1]]

    return with_zeros(shape, bits, codes, scales.rows, zeros if stored else None, groups)


def read(parts: Parts, settings: Document) -> None:
    groups = [
        settings.section("config_groups").section(name)
        for name in settings.section("config_groups").values
    ]
    schemes = [group.section("weights") for group in groups]
    layouts = [each.get("format", "dense") for each in (settings, *groups)]
    unknown = [layout for layout in layouts if layout not in _FORMATS]
    if unknown:
        raise NotRead(f"by compressed-tensors in its {unknown[0]:.40} format")
    if settings.section("sparsity_config").get("format", "dense") != "dense" or settings.get(
        "transform_config", {}
    ):
        raise NotRead("by compressed-tensors, with sparse storage or transforms")
    nvfp4.read_compressed(parts)
    for name in parts.stems("_packed"):
        parts.put(name, _packed(parts, name, {scheme.get("num_bits", 8) for scheme in schemes}))
    _read_scaled(
        parts, [size for scheme in schemes for size in scheme.items("block_structure", int)][:2]
    )
