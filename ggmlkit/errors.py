"""Every error that ggmlkit raises on purpose. A message names the cause, then the remedy."""

import math
from collections.abc import Iterable, Sequence


class Error(Exception):
    """The base of all ggmlkit's errors."""


class DamagedError(Error):
    """A file is cut short, incomplete or inconsistent with itself."""


class CutShortError(DamagedError):
    """A file ends before something that it should hold."""


class UnsupportedError(Error):
    """The input is sound, but the request cannot be met faithfully."""


class UsageError(Error):
    """An argument is wrong, whatever the files hold."""


class ArgumentError(UsageError, TypeError):
    """An argument has the wrong type."""


def listing(items: Iterable[object], most: int = 4) -> str:
    """The first few items and a count of the rest, for use in a message."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(text: object) -> str:
    """Text from a file, with whatever could steer a terminal written as an escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def in_units(count: float, units: Sequence[str] = (" bytes", " kB", " MB", " GB", " TB")) -> str:
    power = min(len(units) - 1, int(math.log10(max(1, count)) // 3))
    if power == 0:
        return f"{count:.0f}{units[0]}"
    number = count / 1000**power
    decimals = 1 if number >= 10 else 2
    return f"{number:.{decimals}f}{units[power]}"
