"""Arrays in temporary files, so that memory follows one layer and not the model."""

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.sources import Computed
from ..errors import Error
from ..quant import Array, Bytes, StorageType


class Scratch:
    """The files have no names, so nothing is left behind however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._free: dict[tuple[int, ...], list[Array]] = defaultdict(list)

    def array(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                # Or a full disk would end the process when a page is written.
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
        except OSError as error:
            raise Error(
                f"cannot keep temporary files in {self._folder}: {error.strerror}. "
                "Make room, or write elsewhere."
            ) from None

    def borrow(self, shape: tuple[int, ...]) -> Array:
        """A float32 array with any contents."""
        return self._free[shape].pop() if self._free[shape] else self.array(shape, np.float32)

    def give_back(self, array: Array) -> None:
        self._free[array.shape].append(array)

    def matrices(
        self, like: Mapping[str, Tensor], types: Mapping[str, StorageType]
    ) -> dict[str, tuple[Tensor, Bytes]]:
        """For each name in `types` a tensor of that type, and the rows that it will read.

        One file holds them all.
        """
        sizes = {name: kind.bytes_for(like[name].size) for name, kind in types.items()}
        whole = self.array((max(1, sum(sizes.values())),), np.uint8)
        start = 0
        made = {}
        for name, size in sizes.items():
            rows = whole[start : start + size].reshape(like[name].source.count, -1)
            made[name] = _tensor(like[name], types[name], rows), rows
            start += size
        return made

    def rewritten(
        self,
        checkpoint: Checkpoint,
        names: Iterable[str],
        kind: StorageType,
        encode: Callable[[Array], Bytes],
    ) -> Checkpoint:
        """With the rows of those matrices as `encode` gives them."""
        made = self.matrices(checkpoint.tensors, dict.fromkeys(names, kind))
        for name, (_, rows) in made.items():
            original = checkpoint.tensors[name]
            for start, stop in original.tiles():
                rows[start:stop] = encode(original.rows(start, stop))
        return checkpoint.replace(tensors={name: tensor for name, (tensor, _) in made.items()})


def _tensor(like: Tensor, kind: StorageType, rows: Bytes) -> Tensor:
    return Tensor(
        like.shape,
        kind,
        Computed(len(rows), lambda start, stop: rows[start:stop]),
        like.source_name,
    )
