"""A file on the hub as bytes that are fetched when they are read, by HTTP ranges.

HfFileSystem would take the whole file for the range, from a mirror that ignores ranges.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from ...errors import Error
from ...quant import Bytes
from . import requests

BLOCK = 1 << 16
FIRST_REQUEST = 1 << 18
LONGEST_DETOUR = 1 << 26  # bytes that are read to reach a range, from a server that ignores ranges
MOST_BYTES = 1 << 28  # of one file
_REMEDY = "Download it with `hf download`, and inspect that"


class RemoteBytes:
    """It serves as a slice of a `File`."""

    def __init__(
        self, name: str, url: str, explaining: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._name = name
        self._url = url
        self._explaining = explaining
        self._blocks: dict[int, bytes] = {}
        self._size = 0
        self._received = 0
        self._fetch(0, FIRST_REQUEST)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> Bytes:
        start, stop, _ = span.indices(self._size)
        numbers = range(start // BLOCK, -(-stop // BLOCK))
        missing = [number for number in numbers if number not in self._blocks]
        if missing:
            self._fetch(missing[0] * BLOCK, min(self._size, (missing[-1] + 1) * BLOCK))
        data = b"".join(self._blocks[number] for number in numbers)
        return np.frombuffer(data, np.uint8)[start % BLOCK :][: stop - start]

    def _fetch(self, start: int, stop: int) -> None:
        if self._received + stop - start > MOST_BYTES:
            raise Error(f"{self._name} cannot be listed from its headers alone. {_REMEDY}.")
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with self._explaining(), requests.get(self._url, headers) as (response, chunks):
            if response.status_code == 206:
                self._size = int(response.headers["Content-Range"].rpartition("/")[2])
            elif start > LONGEST_DETOUR or "Content-Length" not in response.headers:
                raise Error(f"the server of {self._name} does not send parts of files. {_REMEDY}.")
            else:
                self._size = int(response.headers["Content-Length"])
                start = 0
            wanted = min(stop, self._size) - start
            data = bytearray()
            for chunk in chunks:
                data += chunk
                if len(data) >= wanted:
                    break
            if len(data) < wanted:
                raise ConnectionError("the answer was cut short")
        self._received += wanted
        for offset in range(0, wanted, BLOCK):
            self._blocks[(start + offset) // BLOCK] = bytes(data[offset : offset + BLOCK])
