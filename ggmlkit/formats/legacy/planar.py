"""The first Q4 files kept each row's scales together. Only the scales tell such a file."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.sources import Planes, Source, Window
from ...quant import BlockType

ROW_ORDER = ("m", "d", "q")
SAMPLE_ROWS = 64


def _has_planar_form(tensor: Tensor) -> bool:
    return (
        tensor.type in ("q4_0", "q4_1")
        and tensor.storage.variant in ("ggml", "ggjt1")
        and tensor.size > 0
    )


def as_planar(tensor: Tensor) -> Tensor:
    if not (_has_planar_form(tensor) and isinstance(tensor.storage, BlockType)):
        return tensor
    sizes = tensor.storage.layout.areas
    rows = tensor.source.count
    blocks = tensor.width // 32
    areas: dict[str, Source] = {}
    offset = 0
    for area in (area for area in ROW_ORDER if area in sizes):
        size = blocks * sizes[area]
        areas[area] = Window(tensor.source, 0, rows, slice(offset, offset + size))
        offset += size
    return replace(tensor, source=Planes({area: areas[area] for area in sizes}, rows, blocks))


def _plausible_scales(tensor: Tensor) -> int:
    blocks = tensor.raw(0, min(SAMPLE_ROWS, tensor.source.count)).reshape(-1, tensor.storage.size)
    scales = np.abs(blocks[:, :4].view("<f4"))
    with np.errstate(invalid="ignore"):
        return int(np.sum((scales == 0) | ((scales > 2.0**-40) & (scales < 2.0**10))))


def is_planar(tensors: Iterable[Tensor]) -> bool:
    """Read in the wrong layout, half of the scales are really codes.

    The first matrix that differs decides.
    """
    for tensor in filter(_has_planar_form, tensors):
        lead = _plausible_scales(as_planar(tensor)) - _plausible_scales(tensor)
        if lead:
            return lead > 0
    return False
