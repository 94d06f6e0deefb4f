"""Reading a binary header in order, with each count checked before it is believed."""

import struct
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from ...checkpoint import File
from ...quant import Bytes

MAX_TENSORS = 1 << 18
MAX_TOKENS = 1 << 22
MAX_LAYERS = 4096
MAX_HEADER_BYTES = 1 << 28
READ_AHEAD = 1 << 12


class Cursor:
    def __init__(self, file: File, position: int = 0, what: str = "the header") -> None:
        self.file = file
        self.position = position
        self.what = what  # named in the error if the file ends here

    @property
    def at_end(self) -> bool:
        return self.position >= self.file.size

    def array(self, size: int) -> Bytes:
        data = self.file.array(self.position, size, self.what)
        self.position += size
        return data

    def take(self, size: int) -> bytes:
        self.file.require(self.position + size, self.what)
        return self.array(self.limited(size, MAX_HEADER_BYTES, "bytes in one field")).tobytes()

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout)))

    def integer(self, code: str = "I") -> int:
        number: int = self.unpack(code)[0]
        return number

    def limited(self, count: int, most: int, things: str) -> int:
        if not 0 <= count <= most:
            raise self.file.damaged(
                f"{self.what} claims {count:,} {things}, and the limit is {most:,}"
            )
        return count

    def align(self, boundary: int) -> None:
        self.position += -self.position % boundary

    def _ahead(self, size: int) -> bytes:
        """At least that many of the next bytes, and about as many again for what will be asked
        next.
        """
        self.file.require(self.position + size, self.what)
        self.limited(size, MAX_HEADER_BYTES, "bytes of strings")
        return self.file.array(
            self.position, min(2 * size + READ_AHEAD, self.file.size - self.position)
        ).tobytes()

    def strings(
        self,
        count: int,
        *,
        length: str = "I",
        before: int = 0,
        after: int = 0,
        longest: int = MAX_HEADER_BYTES,
    ) -> tuple[list[bytes], bytes]:
        """Length-prefixed strings, and the bytes that stand before or after each, joined.

        Vocabularies make this a hot loop of opening a file, so it works on the buffer directly.
        """
        prefix = struct.Struct(f"<{before}x{length}")
        self.file.require(self.position + count * (prefix.size + after), self.what)
        read = prefix.unpack_from
        skip = prefix.size
        data = b""
        strings = []
        extras = []
        end = 0
        copied = 0
        for _ in range(count):
            start = end + skip
            if start > copied:
                data = self._ahead(start)
                copied = len(data)
            (size,) = read(data, end)
            end = start + size + after
            if end > copied or size > longest:
                self.limited(size, longest, "bytes in one string")
                data = self._ahead(end)
                copied = len(data)
            strings.append(data[start : start + size])
            if before or after:
                extras.append(
                    data[end - after : end] if after else data[start - skip : start - skip + before]
                )
        self.position += end
        return strings, b"".join(extras)


def refuse_overlaps(file: File, spans: Iterable[tuple[int, int, str]]) -> None:
    """Each span is a tensor's offset, size and name."""
    for (start, size, name), (following, _, other) in pairwise(
        sorted(span for span in spans if span[1])
    ):
        if start + size > following:
            raise file.damaged(f"the bytes of {name:.80} and {other:.80} overlap")
