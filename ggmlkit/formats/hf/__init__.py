"""Hugging Face folders: a config.json, weights in safetensors or torch shards, and a tokenizer."""

from . import whisper
from .read import INDEXES, WEIGHTS, belongs_to_folder, has_model, read_beside, read_folder
from .write import TARGET, as_named

__all__ = [
    "INDEXES", "TARGET", "WEIGHTS", "as_named", "belongs_to_folder", "has_model", "read_beside", "read_folder",
    "whisper",
]  # fmt: skip
