"""Every error that ggmlkit raises on purpose. A message names the cause, then the remedy."""

from collections.abc import Iterable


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
