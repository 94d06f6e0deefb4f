"""A record of the files that conversions wrote, by which --force knows what it may delete.

It lies in the user's cache, so an output folder holds nothing but the model.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MOST_KEPT = 4096


def _folder() -> Path:
    import platformdirs

    cache = os.environ.get("GGMLKIT_CACHE_DIR") or platformdirs.user_cache_dir("ggmlkit")
    return Path(cache, "receipts")


def _receipt(path: Path) -> Path:
    """Its name says all: any change to the file gives another."""
    status = path.lstat()
    facts = f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"
    return _folder() / hashlib.sha256(os.fsencode(facts)).hexdigest()


def is_ours(path: Path) -> bool:
    """Whether a conversion wrote it, and nothing has changed it since."""
    with suppress(OSError):
        return _receipt(path).exists()
    return False


def record(paths: Iterable[Path]) -> None:
    """Without a receipt a file is only kept, so a cache that cannot be written does no harm."""
    with suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        for path in paths:
            _receipt(path).touch()
        receipts = list(_folder().iterdir())
        if len(receipts) > MOST_KEPT:
            receipts.sort(key=os.path.getmtime)
            for oldest in receipts[: MOST_KEPT // 2]:
                oldest.unlink()
