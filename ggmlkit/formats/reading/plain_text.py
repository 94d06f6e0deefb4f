"""Text as people's editors save it."""

import codecs
from pathlib import Path

from ...errors import Error

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(head: bytes) -> str:
    """By the byte order mark, or else by the zeros in ASCII text that is stored as UTF-16."""
    marked = (name for mark, name in _MARKS.items() if head.startswith(mark))
    zeros = tuple(byte == 0 for byte in head[:4])
    unmarked = {(False, True, False, True): "utf-16-le", (True, False, True, False): "utf-16-be"}
    return next(marked, None) or unmarked.get(zeros, "utf-8-sig")  # type: ignore[arg-type]


def decode_text(data: bytes, origin: object) -> str:
    """Line ends are kept as they are."""
    try:
        return data.decode(encoding_of(data[:4]))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Error(f"{origin} is not UTF-8 or UTF-16 text (see line {line}). Save it as UTF-8.") from None


def as_utf8(data: bytes, origin: object) -> bytes:
    """The same text without a byte order mark. UTF-8 is not decoded, which leaves checking it to the caller."""
    is_utf8 = encoding_of(data[:4]) == "utf-8-sig"
    return data.removeprefix(codecs.BOM_UTF8) if is_utf8 else decode_text(data, origin).encode()


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}. Check the path.") from None
