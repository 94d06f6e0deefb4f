"""GGUF: versions 1 to 3 and shards are read, and version 3 is written."""

from .model_keys import ARCHITECTURE, own_keys, stored_key
from .read import describe, read, sniff
from .write import TARGET, write_model

__all__ = ["ARCHITECTURE", "TARGET", "describe", "own_keys", "read", "sniff", "stored_key", "write_model"]
