"""What each known architecture consists of: its config and the tensors that follow from it."""

from ..registry import Checkpoint
from .base import Schema, Transformer
from .llama import Llama
from .nanochat import Nanochat
from .whisper import Whisper

__all__ = ["SCHEMAS", "Llama", "Nanochat", "Schema", "Transformer", "Whisper", "runs", "schema_of"]

SCHEMAS: dict[str | None, type[Schema]] = {"llama": Llama, "nanochat": Nanochat, "whisper": Whisper}


def schema_of(checkpoint: Checkpoint) -> type[Schema] | None:
    """Its architecture, if ggmlkit understands every part of it. Otherwise it can only be listed and copied."""
    return SCHEMAS.get(checkpoint.architecture) if checkpoint.tensors and not checkpoint.obstacles else None


def runs(checkpoint: Checkpoint) -> bool:
    """Whether it is a language model that ggmlkit can run. Each `Transformer` has a graph in `models`."""
    return issubclass(schema_of(checkpoint) or Schema, Transformer)
