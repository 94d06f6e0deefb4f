"""Files that people take for a model, a shard or a tokenizer, and what to tell them."""

import re
from pathlib import Path

from ..errors import DamagedError, Error
from ..registry import File

_UNPACK = "Unpack it, and give the path of what comes out"
_IMPOSTORS = [
    (rb"\Z", "is empty", "Download it again"),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the file that it stands for",
        "Run `git lfs pull` in its repository, or download the file itself",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|\?xml)",
        "is an HTML page",
        "Download the file itself: on Hugging Face its link has /resolve/ where the page's has /blob/",
    ),
    (rb"\x1f\x8b\x08", "is a gzip archive", _UNPACK),
    (rb"BZh\d1AY", "is a bzip2 archive", _UNPACK),
    (rb"\xfd7zXZ\0", "is an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "is a zstd archive", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "is a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "is a RAR archive", _UNPACK),
    (rb"(?s).{257}ustar", "is a tar archive", _UNPACK),
    (rb"nsgg", "is a saved llama.cpp prompt cache, not a model", "Give the model that it was made with"),
    (rb"\x89HDF", "is an HDF5 file, which ggmlkit does not read", "Export the weights as safetensors"),
    (rb"\x93NUMPY", "is a single NumPy array, not a model", "Open it with numpy.load"),
    (rb"\0{64}", "starts with nothing but zeros, as an unfinished download does", "Download it again"),
]
_SLICE = re.compile(r"(.*\.part)(\d+)(of(\d+))")


def open_file(path: Path, *, zip_expected: bool = False) -> File:
    """Map a file, or all the byte slices that it is one of, unless it is plainly something else."""
    paths = _slices(path)
    for index, piece in enumerate(paths):
        head = File.open(piece).head(512)
        for pattern, what, remedy in _IMPOSTORS[: 3 if index else None]:  # later slices start with anything
            if re.match(pattern, head):
                raise Error(f"{piece} {what}. {remedy}.")
    file = File.open(*paths)
    if not zip_expected and file.head(4) == b"PK\x03\x04":
        raise zipped(file)
    return file


def zipped(file: File) -> Error:
    return Error(f"{file.path} is a zip archive of other files. {_UNPACK}.")


def open_part(path: Path, number: int, count: int, *, zip_expected: bool = False) -> File:
    if not path.exists():
        raise DamagedError(f"{path} is missing: it is part {number} of {count}. Download it into that folder.")
    return open_file(path, zip_expected=zip_expected)


def _slices(path: Path) -> list[Path]:
    named = _SLICE.fullmatch(path.name)
    if not named or not 1 <= int(named[2]) <= int(named[4]) <= 999:
        return [path]
    digits = len(named[4]) if len(named[2]) == len(named[4]) else 1
    paths = [path.with_name(f"{named[1]}{n + 1:0{digits}}{named[3]}") for n in range(int(named[4]))]
    for piece in paths:
        if not piece.exists():
            raise DamagedError(f"{piece} is missing: it is one of {len(paths)} slices. Download it too.")
    return paths
