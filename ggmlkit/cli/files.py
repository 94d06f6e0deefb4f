"""The small files that commands save beside their result: dumps, logits and pictures."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .. import formats
from ..errors import Error


@contextmanager
def saving(path: Path, inputs: Iterable[Path]) -> Iterator[BinaryIO]:
    """An earlier file of that name is replaced once the new one is whole, unless it is an input or
    a model.
    """
    if path.exists():
        is_input = any(source.exists() and path.samefile(source) for source in inputs)
        if is_input or not path.is_file() or formats.is_model(path):
            raise Error(
                f"{path} is an input, a model or a folder, and is never overwritten. "
                "Choose another name."
            )
    partial = path.with_name(f".{path.name}.partial-{os.getpid()}")
    try:
        with partial.open("wb") as out:
            yield out
        partial.replace(path)
    except OSError as error:
        raise Error(
            f"cannot write {path}: {error.strerror or error}. Make room, or choose another place."
        ) from None
    finally:
        partial.unlink(missing_ok=True)
