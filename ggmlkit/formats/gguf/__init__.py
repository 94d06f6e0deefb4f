"""GGUF: versions 1 to 3 and shards are read, and version 3 is written."""

from .model_keys import ARCHITECTURE, own_keys
from .read import describe, read, sniff
from .write import TARGET, copy, write_model

__all__ = ["ARCHITECTURE", "TARGET", "copy", "describe", "own_keys", "read", "sniff", "write_model"]
