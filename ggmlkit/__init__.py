"""Open, explain, convert and run model weight files. Only the names in `__all__` are public."""

from .chat import Chat
from .conversion import Conversion, convert
from .errors import DamagedError, Error, UnsupportedError, UsageError
from .evaluation import Perplexity, perplexity
from .inspection import diff, inspect, verify
from .loading import load
from .model import Generation, Model, State
from .registry import Checkpoint, Tensor
from .text.tokenizer import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "Chat",
    "Checkpoint",
    "Conversion",
    "DamagedError",
    "Error",
    "Generation",
    "Model",
    "Perplexity",
    "State",
    "Tensor",
    "Tokenizer",
    "UnsupportedError",
    "UsageError",
    "convert",
    "diff",
    "inspect",
    "load",
    "perplexity",
    "verify",
]
