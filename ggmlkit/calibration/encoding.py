"""Encoding float32 rows by the kernels, with or without an importance for each column."""

import numpy as np

from ..quant import F32, Array, Bytes, CodedType


def _relative(importance: Array) -> Array:
    """A column that was never used must not make a whole group worthless."""
    shares: Array = importance / (importance.mean(axis=-1, keepdims=True) + 1e-30) + 1e-6
    return shares


def _padded(array: Array, batch: int) -> Array:
    flat = np.ascontiguousarray(array, np.float32).ravel()
    return np.pad(flat, (0, -len(flat) % batch)) if len(flat) % batch else flat


def encode_and_measure(
    kind: CodedType, values: Array, importance: Array | None, *, compiled: bool
) -> tuple[Bytes, Array | None]:
    """A kernel also gives the sums of the squared errors and of the squared values."""
    if importance is not None:
        importance = np.broadcast_to(_relative(importance), values.shape)
    if not compiled:
        return kind.encode(values, importance), None
    from ..jit.kernels import encoders

    batch = encoders.batch_size(kind)
    if batch is None:
        return kind.encode(values, importance), None
    flat = _padded(values, batch)
    out = np.empty(kind.bytes_for(len(flat)), np.uint8)
    if importance is None:
        sums = encoders.encode(out, kind, flat.view(np.uint8), F32, len(flat))
    else:
        sums = encoders.search(out, kind, flat, _padded(importance, batch))
    return out[: kind.bytes_for(values.size)].reshape(len(values), -1), sums


def encode(kind: CodedType, values: Array, importance: Array | None, *, compiled: bool) -> Bytes:
    blocks, _ = encode_and_measure(kind, values, importance, compiled=compiled)
    return blocks
