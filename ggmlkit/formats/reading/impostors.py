"""Files that people take for a model, a shard or a tokenizer, and what to tell them."""

import re

from ...checkpoint import File
from ...errors import Error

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
        "Download the file itself: on Hugging Face its link has /resolve/ where the page's has "
        "/blob/",
    ),
    (rb"\x1f\x8b\x08", "is a gzip archive", _UNPACK),
    (rb"BZh\d1AY", "is a bzip2 archive", _UNPACK),
    (rb"\xfd7zXZ\0", "is an xz archive", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "is a zstd archive", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "is a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "is a RAR archive", _UNPACK),
    (rb"(?s).{257}ustar", "is a tar archive", _UNPACK),
    (
        rb"nsgg",
        "is a saved llama.cpp prompt cache, not a model",
        "Give the model that it was made with",
    ),
    (
        rb"\x89HDF",
        "is an HDF5 file, which ggmlkit does not read",
        "Export the weights as safetensors",
    ),
    (rb"\x93NUMPY", "is a single NumPy array, not a model", "Open it with numpy.load"),
    (
        rb"\0{64}",
        "starts with nothing but zeros, as an unfinished download does",
        "Download it again",
    ),
]
_FAILED_DOWNLOADS = _IMPOSTORS[:3]


def refuse_impostor(file: File, *, later_slice: bool) -> None:
    """A later slice of a file may start with any bytes, so only the plainest signs count."""
    head = file.head(512)
    for pattern, what, remedy in _FAILED_DOWNLOADS if later_slice else _IMPOSTORS:
        if re.match(pattern, head):
            raise Error(f"{file.path} {what}. {remedy}.")


def zipped(file: File) -> Error:
    return Error(f"{file.path} is a zip archive of other files. {_UNPACK}.")
