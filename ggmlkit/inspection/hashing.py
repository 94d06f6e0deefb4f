"""SHA-256 of tensors as their file stores them, as gguf-hash gives it."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.sources import Reordered
from ..host import Progress

WEIGHTS_AT_ONCE = 1 << 22


def _bytes_of(tensor: Tensor) -> Iterator[memoryview]:
    """With its rows in the file's order."""
    if isinstance(tensor.source, Reordered):
        tensor = replace(tensor, source=tensor.source.original)
    for piece in tensor.pieces(WEIGHTS_AT_ONCE):
        yield np.ascontiguousarray(piece()).data


def _digest(tensor: Tensor, *totals: "hashlib._Hash") -> str:
    own = hashlib.sha256()
    for data in _bytes_of(tensor):
        for each in (own, *totals):
            each.update(data)
    return own.hexdigest()


def digests(checkpoint: Checkpoint, progress: Progress | None = None) -> tuple[str, dict[str, str]]:
    """That of all the file's tensors in their order, and that of each of the checkpoint's.

    A tensor that is made of several of the file's, or of a part of one, is hashed as it is made.
    """
    checkpoint.require_known_types("hash")
    stored = checkpoint.stored or checkpoint
    whole = hashlib.sha256()
    as_stored = {}
    for done, (name, tensor) in enumerate(stored.tensors.items(), 1):
        as_stored[name] = _digest(tensor, whole)
        if progress:
            progress(done, len(stored.tensors))
    if stored is checkpoint:
        return whole.hexdigest(), as_stored
    each = {}
    for name, tensor in checkpoint.tensors.items():
        original = stored.tensors.get(tensor.source_name)
        is_one_to_one = original is not None and original.size == tensor.size
        each[name] = as_stored[tensor.source_name] if is_one_to_one else _digest(tensor)
    return whole.hexdigest(), each
