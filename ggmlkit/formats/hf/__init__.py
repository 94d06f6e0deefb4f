"""Hugging Face folders: a config.json, weights in safetensors or torch shards, and a tokenizer."""

from .read import (
    CONFIG,
    GENERATION_CONFIG,
    INDEXES,
    QUANTISER_FILES,
    ROTATION,
    WEIGHTS,
    has_model,
    read_folder,
    read_weight_file,
)
from .write import TARGET, sampling_keys, write_folder

__all__ = [
    "CONFIG", "GENERATION_CONFIG", "INDEXES", "QUANTISER_FILES", "ROTATION", "TARGET", "WEIGHTS",
    "has_model", "read_folder", "read_weight_file", "sampling_keys", "write_folder",
]  # fmt: skip
