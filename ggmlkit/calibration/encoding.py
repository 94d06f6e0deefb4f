"""Encoding float32 rows by the kernels, with or without an importance for each column."""

import numpy as np

from ..quant import F32, Array, Bytes, CodedType, Floats


def relative(importance: Array) -> Floats:
    """A column that was never used must not make a whole group worthless."""
    shares: Array = importance / (importance.mean(axis=-1, keepdims=True) + 1e-30) + 1e-6
    return shares.astype(np.float32)


def encode(kind: CodedType, values: Array, importance: Array | None, *, compiled: bool) -> Bytes:
    shares = None if importance is None else relative(importance).ravel()
    if not compiled:
        return kind.encode(values, shares)
    from ..jit.kernels import encoders

    batch = encoders.batch_size(kind)
    if batch is None:
        return kind.encode(values, shares)
    flat = np.ascontiguousarray(values, np.float32).ravel()
    if len(flat) % batch:
        flat = np.pad(flat, (0, -len(flat) % batch))
    out = np.empty(kind.bytes_for(len(flat)), np.uint8)
    encoders.encode(out, kind, flat.view(np.uint8), F32, len(flat), shares)
    return out[: kind.bytes_for(values.size)].reshape(len(values), -1)
