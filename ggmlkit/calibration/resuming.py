"""Which saved work a calibration may go on from, and what becomes of it afterwards."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np

from ..checkpoint import Checkpoint
from ..checkpoint.names import with_alias
from ..errors import Error, UnsupportedError
from .saved import Saved

SUFFIX = ".calibration"  # of the folder, after the output's name
LOCK = "ggmlkit.lock"
PACKAGE = Path(__file__).parents[1]
_log = logging.getLogger("ggmlkit")


def folder_beside(out: Path) -> Path:
    out = out.absolute()
    return out.with_name(out.name + SUFFIX)


@cache
def _edition() -> tuple[str, str]:
    code = b"".join(source.read_bytes() for source in sorted(PACKAGE.rglob("*.py")))
    return hashlib.sha256(code).hexdigest(), np.__version__


def fingerprint(model: Checkpoint, *options: object) -> str:
    """Of the weights themselves, whatever files and adapters they come from, and of this code.

    It refuses damaged weights on the way. No text may reach them, and they would then be found only
    after the long work.
    """
    settings = _edition(), model.architecture, sorted(model.config.items()), options
    digest = hashlib.sha256(repr(settings).encode())
    for name, tensor in model.tensors.items():
        digest.update(repr((name, tensor.shape, tensor.type)).encode())
        for piece in tensor.pieces():
            data = np.ascontiguousarray(piece())
            digest.update(data.data)
            if not np.isfinite(tensor.storage.decode(data)).all():
                raise UnsupportedError(
                    f"{with_alias(name, tensor)} holds NaN or infinity, so the model cannot be "
                    "calibrated. Check it with `ggmlkit inspect --verify`."
                )
    return digest.hexdigest()[:16]


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """The folder is there meanwhile, and is gone afterwards if it is empty."""
    import filelock

    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise Error(
            f"another conversion is calibrating in {folder}. Wait for it, or choose another OUT."
        ) from None
    except OSError as error:
        raise Error(
            f"cannot save the calibration in {folder}: {error.strerror}. Choose another OUT."
        ) from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (folder / LOCK).unlink(missing_ok=True)
            folder.rmdir()


def _where(saved: Saved) -> str:
    return f"{saved.folder} ({saved.size / 1e6:,.1f} MB)"


@contextmanager
def keeping(saved: Saved) -> Iterator[None]:
    """The work is kept unless all goes well."""
    with _held(saved.folder):
        if saved.drop_others():
            _log.info(
                "the work in %s was for other inputs or options, and is dropped.", saved.folder
            )
        if saved.size:
            _log.info("going on from the work that is saved in %s.", _where(saved))
        else:
            _log.info("progress is saved in %s, so the same command can go on.", saved.folder)
        try:
            yield
        except BaseException as stop:
            if not saved.size:
                raise
            kept = f"work so far is saved in {_where(saved)}, and the same command goes on from it."
            if isinstance(stop, Error):
                raise type(stop)(f"{stop} The {kept}") from None
            _log.warning("the %s", kept)
            raise
        saved.drop()
