"""Opening a file of a model, which may be missing, in slices, or something else."""

import re
from pathlib import Path

from ...checkpoint import File
from ...errors import DamagedError
from ...host import allow_open_files
from .impostors import refuse_impostor, zipped

_SLICE = re.compile(r"(.*\.part)(\d+)(of(\d+))")


def open_file(path: Path, *, zip_expected: bool = False) -> File:
    """Map a file, or all the byte slices that it is one of, unless it is plainly something else."""
    paths = _slices(path)
    for index, piece in enumerate(paths):
        refuse_impostor(File.open(piece), later_slice=index > 0)
    file = File.open(*paths)
    if not zip_expected and file.head(4) == b"PK\x03\x04":
        raise zipped(file)
    return file


def open_part(path: Path, number: int, count: int, *, zip_expected: bool = False) -> File:
    allow_open_files(count)
    if not path.exists():
        raise DamagedError(
            f"{path} is missing: it is part {number} of {count}. Download it into that folder."
        )
    return open_file(path, zip_expected=zip_expected)


def _slices(path: Path) -> list[Path]:
    named = _SLICE.fullmatch(path.name)
    if not named or not 1 <= int(named[2]) <= int(named[4]) <= 999:
        return [path]
    digits = len(named[4]) if len(named[2]) == len(named[4]) else 1
    paths = [path.with_name(f"{named[1]}{n + 1:0{digits}}{named[3]}") for n in range(int(named[4]))]
    for piece in paths:
        if not piece.exists():
            raise DamagedError(
                f"{piece} is missing: it is one of {len(paths)} slices. Download it too."
            )
    return paths
