"""The formats that hold one family only, and need more than its tables."""

from collections.abc import Callable
from dataclasses import replace

from ...checkpoint import Checkpoint
from ...formats import state_dicts
from ...formats.legacy import Header
from ...formats.writing.target import Target
from ...models import families
from ...models.decoders.mpt import GGML_FIELDS, GGML_NAMES
from ..config import our_overrides
from . import llama2c, llama_ggml, meta, nanochat_folder, whisper_files

HEADERS = [llama_ggml.HEADER, whisper_files.HEADER]
REPLIT = Header("replit", GGML_FIELDS, GGML_NAMES, scored=True)  # it is only listed
TARGETS: dict[str, dict[str, Target]] = {
    "llama": {**llama_ggml.TARGETS, **llama2c.TARGETS, "torch": meta.TARGET},
    "nanochat": {"torch": nanochat_folder.TARGET},
    "whisper": {"ggml": whisper_files.TARGET},
}
_LEGACY = {"llama": llama_ggml.read, "whisper": whisper_files.read_ggml}
# A tensor that marks a family in a state dict, its reader, and what the reader needs beside the
# file.
_STATE_DICTS: list[tuple[str, Callable[[Checkpoint], Checkpoint | None], str]] = [
    (meta.ANCHOR, meta.read, "its params.json"),
    (nanochat_folder.ANCHOR, nanochat_folder.read, "its meta_*.json"),
    (whisper_files.ANCHOR, whisper_files.read_openai, "the dims that OpenAI's checkpoints hold"),
]


def _recognised(stored: Checkpoint) -> Checkpoint | None:
    if stored.format in llama2c.TARGETS:
        return llama2c.read(stored)
    if stored.format in llama_ggml.TARGETS and stored.architecture in _LEGACY:
        return _LEGACY[stored.architecture](stored)
    if stored.format in ("torch", "safetensors"):
        for anchor, read, needed in _STATE_DICTS:
            if state_dicts.unwrapped(stored.tensors, anchor):
                return read(stored) or stored.noting(state_dicts.needs_beside(needed))
    return None


def translated(stored: Checkpoint) -> Checkpoint:
    """The canonical model, if it is in one of these formats. Otherwise the same checkpoint."""
    model = _recognised(stored) or stored
    if not model.canonical:
        return model
    family = families()[model.architecture or ""]
    return replace(model, overrides={}).replace(config=our_overrides(family, stored))
