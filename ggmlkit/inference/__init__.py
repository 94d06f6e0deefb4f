"""Running a model: logits, incremental decoding, text and scores."""

from .generation import Generation
from .model import Model
from .state import State

__all__ = ["Generation", "Model", "State"]
