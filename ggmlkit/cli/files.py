"""The small files that commands save beside their result: dumps, logits and pictures."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .. import formats
from ..errors import Error
from ..registry import Checkpoint


@contextmanager
def saving(path: Path, checkpoint: Checkpoint) -> Iterator[BinaryIO]:
    """An earlier file of that name is replaced once the new one is whole, unless it is a model."""
    if path.exists():
        is_input = any(path.samefile(source) for source in checkpoint.files)
        if is_input or not path.is_file() or formats.is_model(path):
            raise Error(f"{path} is a model's file or a folder, and is never overwritten. Choose another name.")
    partial = path.with_name(f".{path.name}.partial-{os.getpid()}")
    try:
        with partial.open("wb") as out:
            yield out
        partial.replace(path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        partial.unlink(missing_ok=True)
