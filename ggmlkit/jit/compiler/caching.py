"""Machine code on disk.

Each file starts with a checksum, since damaged code would crash, or compute wrongly.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from .assembler import processor

PACKAGE = Path(__file__).parents[2]
CHECKSUM_BYTES = 32


@cache
def _edition() -> str:
    """A digest of all that the code depends on, beside a routine's name."""
    sources = sorted([*PACKAGE.glob("jit/**/*.py"), *PACKAGE.glob("quant/**/*.py")])
    parts = [
        repr((llvmlite.__version__, *processor())).encode(),
        *(path.read_bytes() for path in sources),
    ]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _folders() -> Iterator[Path]:
    chosen = os.environ.get("GGMLKIT_CACHE_DIR")
    yield Path(chosen) if chosen else PACKAGE / "jit" / "__pycache__"
    import platformdirs

    yield platformdirs.user_cache_path("ggmlkit")


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(f"{name} {_edition()}".encode() + code).digest()


def load(name: str) -> bytes | None:
    """A file that is not whole counts as missing."""
    for folder in _folders():
        with suppress(OSError):
            data = (folder / _edition() / name).read_bytes()
            if data[:CHECKSUM_BYTES] == _checksum(name, data[CHECKSUM_BYTES:]):
                return data[CHECKSUM_BYTES:]
    return None


def save(name: str, code: bytes) -> None:
    """In the first folder that takes it. If none does, the next run only has to compile again."""
    for folder in _folders():
        with suppress(OSError):
            (folder / _edition()).mkdir(parents=True, exist_ok=True)
            (folder / _edition() / name).write_bytes(_checksum(name, code) + code)
            return
