"""What each known architecture consists of: its config and the tensors that follow from it."""

from ..registry import Checkpoint
from .base import Schema, Transformer
from .llama import Llama
from .nanochat import Nanochat
from .whisper import Whisper

__all__ = ["SCHEMAS", "Llama", "Nanochat", "Schema", "Transformer", "Whisper", "runs"]

SCHEMAS: dict[str | None, type[Schema]] = {"llama": Llama, "nanochat": Nanochat, "whisper": Whisper}


def runs(checkpoint: Checkpoint) -> bool:
    """Whether it is a language model that ggmlkit can run. Each `Transformer` has a graph in `models`."""
    schema = SCHEMAS.get(checkpoint.architecture, Schema)
    return issubclass(schema, Transformer) and bool(checkpoint.tensors) and not checkpoint.obstacles
