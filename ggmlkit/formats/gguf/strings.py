"""Arrays of strings.

A vocabulary has hundreds of thousands, and a loop over them would be most of `inspect`.
"""

import struct

import numpy as np

from ..reading.cursor import MAX_HEADER_BYTES, Cursor

WINDOW = 1 << 16
SINGLY = 1 << 10  # strings that are then read one by one, where a window has an unusual one
PREFIX = 8


def _usual_strings(cursor: Cursor, most: int) -> list[str]:
    """Those of one window at once, if each has 1 to 255 bytes and no zero among them. Or else none.

    | length | seven zeros | text | length | ...

    So a length is a byte before a zero, and leads to the next.
    """
    data = cursor.file.array(
        cursor.position, min(WINDOW, cursor.file.size - cursor.position)
    ).copy()
    bounds = np.flatnonzero((data[:-1] != 0) & (data[1:] == 0))[: most + 1]
    starts = bounds[:-1]
    ends = bounds[1:]
    if not len(starts) or starts[0] or (starts + PREFIX + data[starts] != ends).any():
        return []
    if data[starts + PREFIX - 1].any() or not data[starts + PREFIX].all():
        return []
    data[starts] = 0
    cursor.position += int(ends[-1])
    return data[PREFIX : ends[-1]].tobytes().decode(errors="surrogateescape").split("\0" * PREFIX)


def read_strings(cursor: Cursor, count: int, length: str) -> list[str]:
    """`length` is the struct code of their lengths."""
    strings: list[str] = []
    start = cursor.position
    cursor.file.require(start + count * struct.calcsize(length), cursor.what)
    while left := count - len(strings):
        cursor.limited(cursor.position - start, MAX_HEADER_BYTES, "bytes of strings")
        usual = _usual_strings(cursor, left) if length == "Q" else []
        singly = [] if usual else cursor.strings(min(left, SINGLY), length=length)[0]
        strings += usual or [data.decode(errors="surrogateescape") for data in singly]
    return strings
