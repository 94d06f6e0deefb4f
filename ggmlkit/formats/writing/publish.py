"""Putting finished files in place. Until all are whole, nothing under a final name is touched."""

import filecmp
import gc
import os
import secrets
import shutil
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from ...errors import Error, listing
from ...host import Progress
from ...workers import Workers
from . import receipts
from .output import HUGE_PAGE, OutputFile, Stream
from .output_set import OutputSet, nearest_existing, refuse_overwrite

MOST_TILES_AHEAD = 12
LOCK = ".ggmlkit-lock"
LOCK_SECONDS = 60  # it is held only while files are renamed
ENDING_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
Move = tuple[Path, Path]


@dataclass
class Staged:
    """An output that is written, in a hidden folder near its place."""

    outputs: OutputSet
    folder: Path
    with_nan: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def path_of(self, file: OutputFile) -> Path:
        return self.folder / file.path.relative_to(self.outputs.folder)

    def keep(self) -> list[Path]:
        """Give the folder a visible name, so that its files outlive a refusal."""
        self.folder = self.folder.replace(
            self.folder.with_name(f"unpublished-{secrets.token_hex(4)}")
        )
        return [self.path_of(file) for file in self.outputs.files]


def _hidden_name(folder: Path, purpose: str) -> Path:
    """Not tempfile's: on Windows, what is moved out of those keeps its owner-only permissions."""
    return folder / f".ggmlkit-{purpose}-{secrets.token_hex(4)}"


def _require_room(sets: Sequence[OutputSet]) -> None:
    needed: Counter[int] = Counter()  # by disk
    for outputs in sets:
        home = nearest_existing(outputs.folder)
        disk = home.stat().st_dev
        needed[disk] += outputs.size
        free = shutil.disk_usage(home).free
        if free < needed[disk]:
            raise Error(
                f"the output needs {needed[disk]:,} bytes and {home} has {free:,} free. "
                "Make room, or write elsewhere."
            )


@contextmanager
def _explaining(outputs: OutputSet) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Check the free space and the permissions there"
        if sys.platform == "win32" and isinstance(error, PermissionError) and outputs.replaced():
            remedy = "Windows replaces no file while a program has it open, so close any that has"
        raise Error(
            f"cannot write {outputs.files[0].path}: {error.strerror or error}. "
            f"Nothing was changed. {remedy}."
        ) from None


@contextmanager
def staging(sets: Sequence[OutputSet], threads: int, progress: Progress) -> Iterator[list[Staged]]:
    """Write them all. Whatever is not then published or kept is removed."""
    _require_room(sets)
    total = sum(outputs.size for outputs in sets)
    done = 0
    with ExitStack() as cleanup:
        written = []
        for outputs in sets:
            staged = Staged(outputs, _hidden_name(nearest_existing(outputs.folder), "partial"))
            cleanup.callback(shutil.rmtree, staged.folder, ignore_errors=True)
            with _explaining(outputs), Workers(threads) as workers:
                for file in outputs.files:
                    advance = partial(_advance, progress, done, total)
                    _write(staged, file, workers, threads, advance)
                    done += file.size
            written.append(staged)
        yield written


def _advance(progress: Progress, before: int, total: int, position: int) -> None:
    progress(before + position, total)


def _write(
    staged: Staged, file: OutputFile, workers: Workers, threads: int, advance: Callable[[int], None]
) -> None:
    path = staged.path_of(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=HUGE_PAGE) as out:
        stream = Stream(out, workers, min(threads + 2, MOST_TILES_AHEAD), advance, staged.with_nan)
        stream.write(*file.pieces)
        if staged.outputs.replaced():  # a power cut must leave the old or the new
            out.flush()
            os.fsync(out.fileno())


def publish(written: Sequence[Staged], *, force: bool) -> None:
    """All of them appear, or none."""
    if sys.platform == "win32":  # a model that is garbage would still hold its files
        gc.collect()
    with _explaining(written[0].outputs), ExitStack() as locks:
        for folder in sorted({staged.outputs.folder.resolve() for staged in written}):
            locks.enter_context(_alone_in(folder))
        with _uninterrupted():
            for staged in written:
                refuse_overwrite(staged.outputs, force)  # writing may have taken an hour
            _swap(written)
    for staged in written:
        derived = [file.path for file in staged.outputs.files if file.path != staged.outputs.named]
        if derived or staged.outputs.supersedes:
            receipts.record(file.path for file in staged.outputs.files)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """A folder that does not exist yet comes by one rename, which only one conversion can win."""
    import filelock

    lock = filelock.SoftFileLock(folder / LOCK, LOCK_SECONDS) if folder.exists() else nullcontext()
    try:
        with lock:
            yield
    except filelock.Timeout:
        raise Error(
            f"another conversion is writing to {folder}. If none is, remove {folder / LOCK}."
        ) from None


def _may_delete(path: Path, staged: Staged) -> bool:
    """It is the very file that the user named, or nothing is lost with it."""
    if path == staged.outputs.named or receipts.is_ours(path) or not path.exists():
        return True
    new = [staged.path_of(file) for file in staged.outputs.files if file.path == path]
    return bool(new) and filecmp.cmp(path, new[0], shallow=False)


def _unused_name(path: Path) -> Path:
    names = (f"{path.name}.kept{number or ''}" for number in count())
    return next(each for each in map(path.with_name, names) if not os.path.lexists(each))


def _departures(staged: Staged, earlier: Path) -> dict[Path, Path]:
    moves = {}
    kept = []
    for path in staged.outputs.replaced():
        if _may_delete(path, staged):
            moves[path] = earlier / path.relative_to(staged.outputs.folder)
        else:
            moves[path] = _unused_name(path)
            kept.append(moves[path])
    gone = [path for path in staged.outputs.obsolete() if moves[path] not in kept]
    if gone:
        staged.warnings.append(f"the rest of the earlier output went too: {listing(gone, 20)}.")
    if kept:
        staged.warnings.append(
            "some files were in the way, and are not known to be an earlier conversion's. "
            f"They are now {listing(kept, 20)}."
        )
    return moves


def _swap(written: Sequence[Staged]) -> None:
    """One rename where that is enough. Otherwise the file that opens a model comes last."""
    first = written[0].outputs
    if len(written) == 1 and not first.folder.exists():
        first.folder.parent.mkdir(parents=True, exist_ok=True)
        written[0].folder.replace(first.folder)
        return
    if (
        len(written) == 1
        and [file.path for file in first.files] == [first.named]
        and not first.obsolete()
    ):
        written[0].path_of(first.files[0]).replace(first.named)
        return
    departures: dict[Path, Path] = {}
    arrivals: dict[Path, Path] = {}  # by their place, since outputs may have a file in common
    bins = [_hidden_name(staged.folder.parent, "earlier") for staged in written]
    for staged, earlier in zip(written, bins):
        departures = _departures(staged, earlier) | departures
        arrivals |= {file.path: staged.path_of(file) for file in reversed(staged.outputs.files)}
    _all_or_none(
        [*departures.items(), *((source, place) for place, source in arrivals.items())], bins
    )
    for earlier in bins:
        shutil.rmtree(earlier, ignore_errors=True)


def _all_or_none(moves: list[Move], bins: list[Path]) -> None:
    made = []
    for done, (source, destination) in enumerate(moves):
        try:
            if not destination.parent.exists():
                destination.parent.mkdir(parents=True)
                made.append(destination.parent)
            source.replace(destination)
        except OSError as error:
            try:
                for original, moved in reversed(moves[:done]):
                    moved.replace(original)
            except OSError:
                raise Error(
                    f"cannot rename files in {bins[0].parent}: {error.strerror}. Whatever is "
                    f"missing of the earlier output is in {listing(bins)}. Move it back."
                ) from None
            for folder in reversed(made):
                folder.rmdir()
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
