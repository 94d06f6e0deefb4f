"""NVFP4: floats of 4 bits, a scale for each 16 of them, and a second scale for the whole matrix."""

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.scaled import Scaled
from ...checkpoint.sources import Computed
from ...quant import NVFP4, Array, Bytes
from ...quant.nvfp4 import NVFP4_GROUP, as_nvfp4
from .parts import Parts, floats


def blocks(parts: Parts, codes_name: str, scales_name: str) -> Tensor:
    """The matrix before its second scale. Its codes stay as they are."""
    codes = parts.take(codes_name, "u8", "u32", dimensions=(2, 3))
    scales = parts.take(scales_name, "f8_e4m3", "u8")
    width = 2 * codes.storage.bytes_for(codes.width)
    shape = (*codes.shape[:-1], width)
    parts.require(scales.shape == (*shape[:-1], width / NVFP4_GROUP), codes_name)
    lacking = -width % NVFP4.block

    def rows(start: int, stop: int) -> Bytes:
        padded_codes = np.pad(codes.raw(start, stop), ((0, 0), (0, lacking // 2)))
        padded_scales = np.pad(scales.raw(start, stop), ((0, 0), (0, lacking // NVFP4_GROUP)))
        return as_nvfp4(padded_codes, padded_scales)

    def values(start: int, stop: int) -> Array:
        return NVFP4.decode(rows(start, stop))[:, :width]

    if lacking:
        return floats(shape, NVFP4.name, NVFP4.bits, values)
    return Tensor(shape, NVFP4, Computed(codes.source.count, rows), codes_name)


def _read(
    parts: Parts, codes: str, second_scale: str, input_scale: str, *, divides: bool = False
) -> None:
    """The arguments are the endings of each matrix's tensors."""
    for stem in parts.stems(second_scale):
        base = blocks(parts, stem + codes, f"{stem}.weight_scale")
        scale = parts.take(stem + second_scale)
        parts.require(scale.size in (1, base.source.count // base.shape[-2]), stem)
        of_inputs = parts.tensors.pop(stem + input_scale, None)
        parts.put(f"{stem}.weight", Scaled(base, scale, of_inputs, divides).tensor())


def read_modelopt(parts: Parts) -> None:
    _read(parts, ".weight", ".weight_scale_2", ".input_scale")


def read_compressed(parts: Parts) -> None:
    _read(parts, ".weight_packed", ".weight_global_scale", ".input_global_scale", divides=True)
