"""Text as people's editors save it."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path

from ...errors import Error


def decode_text(data: bytes, origin: object) -> str:
    """Line ends are kept as they are."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(
            f"{origin} is not UTF-8 or UTF-16 text (see line {line}). Save it as UTF-8."
        ) from None


def as_utf8(data: bytes, origin: object) -> bytes:
    """The same text without a byte order mark.

    UTF-8 is not decoded, which leaves checking it to the caller.
    """
    is_utf8 = json.detect_encoding(data).startswith("utf-8")
    return data.removeprefix(codecs.BOM_UTF8) if is_utf8 else decode_text(data, origin).encode()


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}. Check the path.") from None


def read_lines(path: Path) -> Iterator[str]:
    """One at a time, without their ends. A form feed or U+2028 ends none."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            for line in io.TextIOWrapper(file, encoding):
                yield line.removesuffix("\n")
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}. Check the path.") from None
