"""The formats that hold one family only, and need more than its tables: shards, parts, generations."""

from collections.abc import Callable
from dataclasses import replace

from ...formats import state_dicts
from ...formats.legacy import Header
from ...formats.writing.target import Target
from ...registry import Checkpoint
from ..mpt import GGML_FIELDS, GGML_NAMES
from . import llama2c, llama_ggml, meta, nanochat_folder, whisper_files

HEADERS = [llama_ggml.HEADER, whisper_files.HEADER]
REPLIT = Header("replit", GGML_FIELDS, GGML_NAMES, scored=True)  # it is only listed
TARGETS: dict[str, dict[str, Target]] = {
    "llama": {**llama_ggml.TARGETS, **llama2c.TARGETS, "torch": meta.TARGET},
    "nanochat": {"torch": nanochat_folder.TARGET},
    "whisper": {"ggml": whisper_files.TARGET},
}
# A tensor that marks a family in a state dict, its reader, and what the reader needs beside the file.
_STATE_DICTS: list[tuple[str, Callable[[Checkpoint], Checkpoint | None], str]] = [
    (meta.ANCHOR, meta.read, "its params.json"),
    (nanochat_folder.ANCHOR, nanochat_folder.read, "its meta_*.json"),
    (whisper_files.ANCHOR, whisper_files.read_openai, "the dims that OpenAI's checkpoints hold"),
]


def recognised(listed: Checkpoint) -> Checkpoint:
    """The canonical model in one of these formats, or the same checkpoint."""
    if listed.format in llama2c.TARGETS:
        return llama2c.read(listed)
    for anchor, read, needed in _STATE_DICTS if listed.format in ("torch", "safetensors") else ():
        if state_dicts.unwrapped(listed.tensors, anchor):
            found = read(listed)
            return replace(found, canonical=True) if found else listed.noting(state_dicts.needs_beside(needed))
    return listed
