"""Storage types: how weights become bytes and back. Nothing here knows about files."""

from .storage import Array, BlockType, Bytes, DecodedType, Floats, StorageType, UnknownType
from .table import (
    BF16,
    F16,
    F32,
    GGML_IDS,
    HF_MXFP4,
    IQ4,
    LAYOUTS,
    MXFP4,
    PLAIN,
    decoded_type,
    ggml_type,
    int8_groups,
    integer_type,
    unknown_type,
)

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
    "DecodedType",
    "Floats",
    "StorageType",
    "UnknownType",
    "decoded_type",
    "ggml_type",
    "int8_groups",
    "integer_type",
    "unknown_type",
]
