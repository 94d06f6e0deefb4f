"""SHA-256 of tensors as their file stores them, as gguf-hash gives it."""

import hashlib
from dataclasses import replace

import numpy as np

from ..host import Progress
from ..registry import Checkpoint
from ..registry.sources import Reordered

WEIGHTS_AT_ONCE = 1 << 22


def digests(checkpoint: Checkpoint, progress: Progress | None = None) -> tuple[str, dict[str, str]]:
    """That of all the tensors in their order, and that of each."""
    checkpoint.require_known_types("hash")
    whole, each = hashlib.sha256(), {}
    for done, (name, tensor) in enumerate(checkpoint.tensors.items(), 1):
        stored = replace(tensor, source=tensor.source.original) if isinstance(tensor.source, Reordered) else tensor
        own = hashlib.sha256()
        for piece in stored.pieces(WEIGHTS_AT_ONCE):
            data = np.ascontiguousarray(piece()).data
            own.update(data)
            whole.update(data)
        each[name] = own.hexdigest()
        if progress:
            progress(done, len(checkpoint.tensors))
    return whole.hexdigest(), each
