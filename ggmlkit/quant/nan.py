"""Finding NaN in stored bytes, at about the speed of copying them."""

from contextlib import suppress

import numpy as np

from ..errors import UnsupportedError
from .storage import BlockType, Bytes, StorageType
from .table import BF16

_INFINITY_BITS = {"f16": 0x7C00, "bf16": 0x7F80}  # without the sign, NaN's are larger


def holds_nan(storage: StorageType, data: Bytes) -> bool:
    """In a block type, only a scale can be one."""
    if not data.size or not storage.is_float:
        return False
    if storage.name in _INFINITY_BITS:
        return bool((data.view("<u2") & 0x7FFF).max() > _INFINITY_BITS[storage.name])
    if isinstance(storage, BlockType):
        layout = storage.layout
        if layout.has_exponents:
            return False
        blocks = data.reshape(-1, layout.size)
        if layout.has_brain_floats:
            return any(holds_nan(BF16, layout.area(blocks, name)) for name in layout.floats)
        areas = [layout.area(blocks, name).view(dtype) for name, dtype in layout.floats.items()]
        return any(np.isnan(area).any() for area in areas)
    if storage.name in ("f32", "f64"):
        return bool(np.isnan(data.view(f"<f{storage.size}").max()))
    with suppress(UnsupportedError):  # a type that can only be copied
        return not storage.quantised and bool(np.isnan(storage.decode(data)).any())
    return False
