"""Hugging Face folders: config.json by a family's settings, and the tensors by its table."""

from .config import family_of
from .parts import part_tensors
from .reading import read
from .weights import is_buffer, is_from_mlx, is_quantised_folder
from .writing import target

__all__ = [
    "family_of",
    "is_buffer",
    "is_from_mlx",
    "is_quantised_folder",
    "part_tensors",
    "read",
    "target",
]
