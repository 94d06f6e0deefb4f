"""Putting finished files in place. Until all are whole, nothing under a final name is touched."""

import os
import re
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from ...errors import Error, listing
from ...host import Progress
from ...workers import Workers
from .output import HUGE_PAGE, OutputFile, Stream

MOST_TILES_AHEAD = 12
# It is held only while files are renamed.
LOCK = ".ggmlkit-lock"
LOCK_SECONDS = 60
ENDING_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


@dataclass(frozen=True)
class OutputSet:
    files: Sequence[OutputFile]  # in one folder
    supersedes: str  # a pattern for the pieces of an earlier output
    names: frozenset[str]  # of all its files, even those that are there already
    obsolete: Sequence[Path] = ()  # the pieces that a reader would mix with the new ones

    def as_of_now(self) -> "OutputSet":
        if not (self.supersedes and self.folder.exists()):
            return self
        others = [path for path in sorted(self.folder.iterdir()) if path.name not in self.names]
        return replace(
            self, obsolete=[path for path in others if re.fullmatch(self.supersedes, path.name)]
        )

    @property
    def folder(self) -> Path:
        return self.files[0].path.parent

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def replaced(self) -> list[Path]:
        return [
            path
            for path in (*(file.path for file in self.files), *self.obsolete)
            if os.path.lexists(path)
        ]


def _already_there(file: OutputFile) -> bool:
    content = b"".join(piece for piece in file.pieces if isinstance(piece, bytes))
    return (
        file.path.is_file()
        and file.path.stat().st_size == file.size
        and file.path.read_bytes() == content
    )


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def prepare(files: Sequence[OutputFile], inputs: Sequence[Path]) -> OutputSet:
    """Check that the files could be written, without touching anything."""
    folder = files[0].path.parent
    if not nearest_existing(folder).is_dir():
        raise Error(
            f"{nearest_existing(folder)} is a file, where the output needs a folder. "
            "Choose another name."
        )
    names = {file.path.name for file in files}
    new = [file for file in files if not (file.shared and _already_there(file))]
    outputs = OutputSet(new, files[0].supersedes, frozenset(names)).as_of_now()
    for path in outputs.replaced:
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise Error(
                f"{path} is an input of this conversion, and is never overwritten. "
                "Write somewhere else."
            )
        if path.exists() and not path.is_file():
            raise Error(f"{path} exists and is not a regular file. Choose another name.")
    return outputs


def publish(outputs: OutputSet, threads: int, progress: Progress, *, force: bool) -> None:
    refuse_overwrite(outputs, force)
    home = nearest_existing(outputs.folder)
    free = shutil.disk_usage(home).free
    if free < outputs.size:
        raise Error(
            f"the output needs {outputs.size:,} bytes and {home} has {free:,} free. "
            "Make room, or write elsewhere."
        )
    try:
        staged = _hidden_name(home, "partial")
        try:
            staged.mkdir()
            _write(outputs, staged, threads, progress)
            with _alone_in(outputs.folder), _uninterrupted():
                outputs = outputs.as_of_now()  # writing may have taken an hour
                refuse_overwrite(outputs, force)
                _swap(outputs, staged)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    except OSError as error:
        raise Error(
            f"cannot write {outputs.files[0].path}: {error.strerror or error}. "
            "Nothing was changed. Check the free space and the permissions there."
        ) from None


def _hidden_name(folder: Path, purpose: str) -> Path:
    """Not tempfile's folders: on Windows, what is moved out of one keeps its owner-only
    permissions.
    """
    return folder / f".ggmlkit-{purpose}-{secrets.token_hex(4)}"


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """A folder that does not exist yet comes by one rename, which only one conversion can win."""
    import filelock

    try:
        with (
            filelock.SoftFileLock(folder / LOCK, LOCK_SECONDS) if folder.exists() else nullcontext()
        ):
            yield
    except filelock.Timeout:
        raise Error(
            f"another conversion is writing to {folder}. If none is, remove {folder / LOCK}."
        ) from None


def refuse_overwrite(outputs: OutputSet, force: bool) -> None:
    if outputs.replaced and not force:
        raise Error(
            f"{listing(outputs.replaced)} already exists. Choose another name, or pass --force to "
            "replace it."
        )


def _write(outputs: OutputSet, staged: Path, threads: int, progress: Progress) -> None:
    def advance(before: int, position: int) -> None:
        progress(before + position, outputs.size)

    with Workers(threads) as workers:
        for file, before in zip(
            outputs.files, accumulate((file.size for file in outputs.files), initial=0)
        ):
            with (staged / file.path.name).open("wb", buffering=HUGE_PAGE) as out:
                stream = Stream(
                    out, workers, min(threads + 2, MOST_TILES_AHEAD), partial(advance, before)
                )
                for piece in file.pieces:
                    stream.write(piece)
                if outputs.replaced:  # a power cut must not leave neither the old nor the new
                    out.flush()
                    os.fsync(out.fileno())


def _swap(outputs: OutputSet, staged: Path) -> None:
    """One rename where that is enough.

    Otherwise the file that opens the model leaves first and comes last.
    """
    folder = outputs.folder
    files = outputs.files
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(folder)
    elif len(files) == 1 and not outputs.obsolete:
        (staged / files[0].path.name).replace(files[0].path)
    else:
        earlier = _hidden_name(folder, "earlier")
        earlier.mkdir()
        moves = [(path, earlier / path.name) for path in outputs.replaced]
        _all_or_none(
            moves + [(staged / file.path.name, file.path) for file in reversed(files)], earlier
        )
        shutil.rmtree(earlier, ignore_errors=True)


def _all_or_none(moves: list[tuple[Path, Path]], earlier: Path) -> None:
    for done, (source, destination) in enumerate(moves):
        try:
            source.replace(destination)
        except OSError as error:
            try:
                for original, moved in reversed(moves[:done]):
                    moved.replace(original)
            except OSError:
                raise Error(
                    f"cannot rename files in {earlier.parent}: {error.strerror}. "
                    f"Whatever is missing of the earlier output is in {earlier}. Move it back."
                ) from None
            earlier.rmdir()
            raise


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and the like back until the block ends. Only the main thread ever sees them."""
    held: list[int] = []
    numbers = ENDING_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {
        number: signal.signal(number, lambda caught, _: held.append(caught)) for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)
