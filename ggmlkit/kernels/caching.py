"""Numba's cache of machine code, with a checksum on each entry: damaged code would crash, or compute wrongly."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core import serialize, sigutils
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc


class _Checksummed:
    """Stands in for one function's files. An entry that is not whole counts as missing, and is written anew."""

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: object) -> Any:
        try:
            digest, data = self._files.load(key) or (None, b"")
            return pickle.loads(data) if digest == hashlib.sha256(data).digest() else None
        except Exception:  # unpickling damaged bytes may raise anything
            with suppress(OSError):
                self._files.flush()
            return None

    def save(self, key: object, entry: Any) -> None:
        data = serialize.dumps(entry)
        with suppress(OSError):  # a full disk only costs the next run its time
            self._files.save(key, (hashlib.sha256(data).digest(), data))


def compiled(function: Callable[..., None], signature: str, **options: Any) -> Any:
    """A C function, from the cache if it is there."""
    result = CFunc(function, sigutils.normalize_signature(signature), locals={}, options=options)
    with suppress(RuntimeError, OSError):  # no folder is writable
        cache = FunctionCache(function)
        cache._cache_file = _Checksummed(cache._cache_file)
        result._cache = cache
    result.compile()
    return result
