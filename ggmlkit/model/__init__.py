"""Running a model: logits, incremental decoding, text and scores."""

from .generation import Generation, token_limit
from .model import Model
from .state import State

__all__ = ["Generation", "Model", "State", "token_limit"]
