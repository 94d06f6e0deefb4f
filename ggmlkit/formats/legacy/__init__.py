"""The ggml files of 2023, before GGUF: five containers, each a header, a list of tokens and tensor
records.
"""

from collections.abc import Sequence

from ...checkpoint import Checkpoint, File
from .. import adapter_files
from ..reading.cursor import Cursor
from .preamble import Header, Preamble, as_stored, read_preamble
from .records import ADAPTER_MAGIC, CONTAINERS, read_records

__all__ = ["Header", "Preamble", "as_stored", "read", "read_preamble", "sniff"]


def sniff(file: File) -> bool:
    return file.head(4) in {ADAPTER_MAGIC, *(container.magic for container in CONTAINERS.values())}


def read(file: File, headers: Sequence[Header]) -> Checkpoint:
    if file.head(4) == ADAPTER_MAGIC:
        return _read_adapter(file)
    preamble = read_preamble(file, headers)
    read_rest = preamble.header.read or as_stored
    return read_rest(preamble)


def _read_adapter(file: File) -> Checkpoint:
    version, rank, alpha = Cursor(file, 4).unpack("Iii")
    return Checkpoint(
        "ggla",
        "lora",
        {"rank": rank, "alpha": alpha},
        read_records(file, 16, "ggjt3", 32),
        notes=(adapter_files.NOTE,),
        files=file.paths,
        description=f"legacy ggla LoRA adapter, version {version}",
        canonical=False,
    )
