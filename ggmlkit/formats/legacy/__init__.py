"""The ggml files of 2023, before GGUF: LLaMA in five containers, and the other families under its magic."""

from ...registry import Checkpoint, File
from . import families, llama, whisper
from .records import ADAPTER_MAGIC, CONTAINERS
from .write import TARGETS

__all__ = ["TARGETS", "read", "sniff"]


def sniff(file: File) -> bool:
    return file.head(4) in {ADAPTER_MAGIC, *(container.magic for container in CONTAINERS.values())}


def read(file: File) -> Checkpoint:
    if file.head(4) == ADAPTER_MAGIC:
        return families.read_adapter(file)
    front = families.read_front(file)
    readers = {"llama": llama.read, "whisper": whisper.read}
    return readers.get(front.family.name, families.read_other)(front)
