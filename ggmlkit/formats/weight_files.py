"""Torch and safetensors files: which model one holds, if any, and the `torch` target."""

from collections.abc import Callable

from ..errors import UsageError
from ..quant import PLAIN
from ..registry import Checkpoint, File
from . import hf, meta, nanochat, state_dicts
from .state_dicts import StateDict
from .torch import write_saved
from .writing.output import OutputFile
from .writing.target import Request, Target

# A tensor that marks a family, its reader, and what the reader needs beside the file.
_FAMILIES: list[tuple[str, Callable[[StateDict], Checkpoint | None], str]] = [
    (meta.ANCHOR, meta.read, "its params.json"),
    (nanochat.ANCHOR, nanochat.read, "its meta_*.json"),
    ("encoder.conv1.weight", hf.whisper.read_openai, "the dims that OpenAI's checkpoints hold"),
    ("model.embed_tokens.weight", hf.read_beside, "its config.json"),
]


def read(file: File) -> Checkpoint:
    if hf.belongs_to_folder(file.path):
        return hf.read_folder(file.path.parent, file.path)
    state = state_dicts.read(file)
    for anchor, reader, needed in _FAMILIES:
        if state.unwrapped(anchor):
            note = f"if this is a whole model, it needs {needed} beside it to be run or converted."
            return reader(state) or state.checkpoint.noting(note)
    return state.checkpoint


def _write(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    one_file = request.path.suffix in (".pt", ".pth")
    known = None if checkpoint.obstacles else checkpoint.architecture
    if (request.parts or 1) > 1 and (one_file or known != "llama"):
        raise UsageError("only a Meta folder has torch shards. Leave out --parts.")
    if known == "llama":
        return (meta.write_training_checkpoint if one_file else meta.write_folder)(checkpoint, request)
    if known == "nanochat":
        return nanochat.write_folder(checkpoint, request)
    if checkpoint.config:
        request.warn("only the tensors are written, without a config or a tokenizer.")
    return [write_saved(request.path if one_file else request.path / "model.pt", hf.as_named(checkpoint))]


TARGET = Target(
    _write,
    lambda checkpoint, request: PLAIN,
    architectures=frozenset({"llama", "nanochat"}),
    copies_from=frozenset({"torch", "safetensors", "hf"}),
    options=frozenset({"parts"}),
    f32_vectors=False,
)
