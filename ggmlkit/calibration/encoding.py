"""Encoding float32 rows by the kernels, with or without an importance for each column."""

import numpy as np

from ..quant import F32, Array, Bytes, CodedType


def encode(kind: CodedType, values: Array, importance: Array | None, *, compiled: bool) -> Bytes:
    if importance is not None:  # a column that was never used must not make a whole group worthless
        importance = np.broadcast_to(
            importance / (importance.mean(axis=-1, keepdims=True) + 1e-30) + 1e-6, values.shape
        )
    if not compiled:
        return kind.encode(values, importance)
    from ..jit.kernels import encoders

    batch = encoders.batch_size(kind)
    if batch is None:
        return kind.encode(values, importance)

    def padded(array: Array) -> Array:
        flat = np.zeros(values.size + -values.size % batch, np.float32)
        flat[: values.size].reshape(values.shape)[:] = array
        return flat

    flat = padded(values)
    out = np.empty(kind.bytes_for(len(flat)), np.uint8)
    if importance is None:
        encoders.encode(out, kind, flat.view(np.uint8), F32, len(flat))
    else:
        encoders.search(out, kind, flat, padded(importance))
    return out[: kind.bytes_for(values.size)].reshape(len(values), -1)
