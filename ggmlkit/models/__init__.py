"""One file for each architecture that runs: a function from its config and tensors to its graph."""

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UnsupportedError
from ..graph import Graph
from ..registry import Checkpoint, Tensor
from ..schemas import SCHEMAS
from . import llama, nanochat

BUILDERS: dict[str | None, Callable[[Any, Mapping[str, Tensor]], Graph]] = {
    "llama": llama.build,
    "nanochat": nanochat.build,
}


def build_graph(checkpoint: Checkpoint) -> Graph:
    architecture, name = checkpoint.architecture, checkpoint.name
    if architecture == "whisper":
        raise UnsupportedError(
            f"{name} is Whisper, a speech model, and eval runs language models. Run it with whisper.cpp's "
            "whisper-cli; `ggmlkit convert --to ggml` writes the file that it needs."
        )
    if not checkpoint.tensors:
        raise UnsupportedError(f"{name} holds no weights. Give the model, and a tokenizer with --tokenizer.")
    if architecture not in BUILDERS:
        what = f"has the architecture {architecture}" if architecture else "is no model that ggmlkit recognises"
        raise UnsupportedError(f"{name} {what}, and only {' and '.join(map(str, BUILDERS))} run. It can be inspected.")
    return BUILDERS[architecture](SCHEMAS[architecture].of_whole(checkpoint, "run"), checkpoint.tensors)
