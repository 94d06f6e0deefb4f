"""Results go to standard output, and everything else to standard error."""

import json
import logging
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TextIO

from ..errors import printable


def is_terminal(stream: TextIO) -> bool:
    if sys.platform == "win32" and stream.isatty():  # which it says of NUL too
        import ctypes
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
        return bool(ctypes.windll.kernel32.GetConsoleMode(handle, ctypes.byref(ctypes.c_ulong())))
    return stream.isatty()


class Console(logging.Handler):
    def __init__(self, *, quiet: bool) -> None:
        super().__init__()
        self.quiet = quiet
        self._told: set[str] = set()

    def __enter__(self) -> Self:
        if self.quiet or not is_terminal(sys.stderr):
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        logging.getLogger("ggmlkit").setLevel(logging.INFO)
        logging.getLogger("ggmlkit").addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("ggmlkit").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.tell_once("note", [record.getMessage()])

    def tell(self, kind: str, messages: Iterable[str]) -> None:
        if self.quiet:
            return
        for message in messages:
            print(f"{kind}: {printable(message)}", file=sys.stderr)

    def tell_once(self, kind: str, messages: Iterable[str]) -> None:
        new = [message for message in dict.fromkeys(messages) if message not in self._told]
        self._told.update(new)
        self.tell(kind, new)

    @contextmanager
    def progress(self, unit: str) -> Iterator[Callable[[int, int], None] | None]:
        """A bar on a terminal, and nothing elsewhere."""
        if self.quiet or not is_terminal(sys.stderr):
            yield None
            return
        from tqdm import tqdm

        with tqdm(unit=unit, unit_scale=unit == "B", leave=False, delay=0.3) as bar:

            def update(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            yield update

    @contextmanager
    def stages(self) -> Iterator[Callable[[str, int, int], None]]:
        """The same for work in stages, each with a bar and a time of its own."""
        bars: dict[str, Callable[[int, int], None] | None] = {}
        with ExitStack() as current:

            def update(stage: str, done: int, total: int) -> None:
                if stage not in bars:
                    bars[stage] = current.enter_context(self.progress("step"))
                bar = bars[stage]
                if bar:
                    bar(done, total)
                if done >= total:
                    current.close()

            yield update


def print_json(value: object) -> None:
    def finite(item: Any) -> Any:
        """JSON has no NaN or infinity, so they become text."""
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(finite(value), default=str))


def print_fields(fields: Iterable[tuple[str, str]]) -> None:
    """Labelled paragraphs that fit the terminal, or 80 columns in a pipe."""
    width = min(110, shutil.get_terminal_size().columns) if is_terminal(sys.stdout) else 80
    for label, value in fields:
        lines = textwrap.wrap(
            printable(value), max(20, width - 14), break_on_hyphens=False, break_long_words=False
        )
        print(f"{label:<14}" + ("\n" + " " * 14).join(lines))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int) -> None:
    """The first `left` columns are text, and the rest are numbers."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(64, max(map(len, column))) for column in zip(*cells)]
    for row in cells:
        padded = (
            cell.ljust(width) if n < left else cell.rjust(width)
            for n, (cell, width) in enumerate(zip(row, widths))
        )
        print("  ".join(padded).rstrip())


def shape_text(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"
