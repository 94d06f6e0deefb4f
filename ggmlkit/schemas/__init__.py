"""What each known architecture consists of: its config and the tensors that follow from it."""

from .base import Schema, Transformer
from .llama import Llama
from .nanochat import Nanochat
from .whisper import Whisper

__all__ = ["SCHEMAS", "Llama", "Nanochat", "Schema", "Transformer", "Whisper"]

SCHEMAS: dict[str | None, type[Schema]] = {"llama": Llama, "nanochat": Nanochat, "whisper": Whisper}
