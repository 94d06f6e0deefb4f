"""FP8 and compressed-tensors: a matrix in its own orientation, with a scale for all of it, each row
or each block.
"""

import math
import re

import numpy as np

from ...checkpoint import Tensor
from ...quant import Array
from ..reading.documents import Document
from . import nvfp4
from .gptq import with_zeros
from .parts import NotRead, Parts, Rows, floats, integers, unpack_bits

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


def _grid(
    parts: Parts, tensor: Tensor, shape: tuple[int, ...], block: list[int]
) -> tuple[Rows, int]:
    """Scales or zeros with a row for each of the matrix's, and how many columns share one."""
    *leading, rows, width = shape
    each = tensor.size // math.prod(leading)
    down, across = tensor.shape[-2:] if len(tensor.shape) == len(shape) else (each, 1)
    stated = (
        len(block) == 2
        and min(block) > 0
        and (down, across) == (-(-rows // block[0]), -(-width // block[1]))
    )
    parts.require(down * across * math.prod(leading) == tensor.size, tensor.source_name)
    parts.require(stated or rows % down == width % across == 0, tensor.source_name)
    height, group = block if stated else (rows // down, width // across)

    def values(start: int, stop: int) -> Array:
        matrix, row = np.divmod(np.arange(start, stop), rows)
        found: Array = tensor.rows(0, tensor.source.count).reshape(-1, down, across)[
            matrix, row // height
        ]
        return found

    return values, group


def _scaled(parts: Parts, name: str, scale_name: str, block: list[int]) -> Tensor:
    codes = parts.take(name, "f8_e4m3", "f8_e5m2", "i8", dimensions=(2, 3))
    scales, group = _grid(parts, parts.take(scale_name), codes.shape, block)
    stored = None
    if f"{name}_zero_point" in parts.tensors:
        stored = parts.take(f"{name}_zero_point", codes.type)
    if codes.type == "i8" and stored is None:
        return integers(codes.shape, 8, codes.rows, scales, None, group)
    zeros = stored and _grid(parts, stored, codes.shape, block)[0]
    columns = np.arange(codes.width) // group

    def values(start: int, stop: int) -> Array:
        centred = codes.rows(start, stop).astype(np.float32) - (
            zeros(start, stop)[:, columns] if zeros else 0
        )
        result: Array = centred * scales(start, stop)[:, columns]
        return result

    return floats(codes.shape, "int8" if codes.type == "i8" else "fp8", 8, values)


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
