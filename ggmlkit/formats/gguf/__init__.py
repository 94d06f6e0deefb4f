"""GGUF: versions 1 to 3 and shards are read, and version 3 is written."""

from .read import read, sniff
from .write import TARGET

__all__ = ["TARGET", "read", "sniff"]
