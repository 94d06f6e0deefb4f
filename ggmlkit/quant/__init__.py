"""Storage types: how weights become bytes and back. Nothing here knows about files."""

from .storage import Array, BlockType, Bytes, Floats, StorageType
from .table import BF16, F16, F32, GGML_IDS, HF_MXFP4, IQ4, LAYOUTS, MXFP4, PLAIN, ggml_type, int8_groups

__all__ = [
    "BF16",
    "F16",
    "F32",
    "GGML_IDS",
    "HF_MXFP4",
    "IQ4",
    "LAYOUTS",
    "MXFP4",
    "PLAIN",
    "Array",
    "BlockType",
    "Bytes",
    "Floats",
    "StorageType",
    "ggml_type",
    "int8_groups",
]
