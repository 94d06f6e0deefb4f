"""A file on the hub as bytes that are fetched when they are read, by HTTP ranges."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from ..errors import Error
from ..quant import Bytes

BLOCK = 1 << 16
FIRST_REQUEST = 1 << 18
LONGEST_DETOUR = 1 << 26  # bytes that are read to reach a range, from a server that ignores ranges
MOST_BYTES = 1 << 28  # of one file
_REMEDY = "Download it with `hf download`, and inspect that"


@contextmanager
def _response(url: str, start: int, stop: int, timeout: float) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """huggingface_hub's session was requests' before its version 1."""
    utils: Any = import_module("huggingface_hub.utils")
    session = utils.get_session()
    headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response:
            utils.hf_raise_for_status(response)
            yield response, response.iter_bytes(BLOCK)
    else:
        with closing(session.get(url, headers=headers, timeout=timeout, stream=True)) as response:
            utils.hf_raise_for_status(response)
            yield response, response.iter_content(BLOCK)


class RemoteBytes:
    """It serves as a slice of a `File`. `attempt` makes a request, with retries and our own errors."""

    def __init__(self, name: str, url: str, timeout: float, attempt: Callable[[Callable[[], None]], None]) -> None:
        self._name, self._url, self._timeout, self._attempt = name, url, timeout, attempt
        self._blocks: dict[int, bytes] = {}
        self._size = self._received = 0
        attempt(lambda: self._fetch(0, FIRST_REQUEST))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> Bytes:
        start, stop, _ = span.indices(self._size)
        numbers = range(start // BLOCK, -(-stop // BLOCK))
        if missing := [number for number in numbers if number not in self._blocks]:
            self._attempt(lambda: self._fetch(missing[0] * BLOCK, min(self._size, (missing[-1] + 1) * BLOCK)))
        data = b"".join(self._blocks[number] for number in numbers)
        return np.frombuffer(data, np.uint8)[start % BLOCK :][: stop - start]

    def _fetch(self, start: int, stop: int) -> None:
        if self._received + stop - start > MOST_BYTES:
            raise Error(f"{self._name} cannot be listed from its headers alone. {_REMEDY}.")
        with _response(self._url, start, stop, self._timeout) as (response, chunks):
            if response.status_code == 206:
                self._size = int(response.headers["Content-Range"].rpartition("/")[2])
            elif start > LONGEST_DETOUR or "Content-Length" not in response.headers:
                raise Error(f"the server of {self._name} does not send parts of files. {_REMEDY}.")
            else:
                self._size, start = int(response.headers["Content-Length"]), 0
            data, wanted = bytearray(), min(stop, self._size) - start
            for chunk in chunks:
                data += chunk
                if len(data) >= wanted:
                    break
        if len(data) < wanted:
            raise ConnectionError("the answer was cut short")
        self._received += wanted
        self._blocks |= {(start + n) // BLOCK: bytes(data[n : n + BLOCK]) for n in range(0, wanted, BLOCK)}
