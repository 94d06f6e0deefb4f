"""Open, explain, convert and run model weight files. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import DamagedError, Error, UnsupportedError, UsageError
from .inspection import diff, inspect, verify
from .loading import load
from .registry import Checkpoint, Tensor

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

if TYPE_CHECKING:
    from .chat import Chat
    from .conversion import Conversion, convert
    from .evaluation import Perplexity, perplexity
    from .model import Generation, Model, State
    from .text.tokenizer import Tokenizer
else:

    def __getattr__(name: str) -> object:
        """What computes is imported on first use, which makes `inspect` start sooner."""
        for home in ("text.tokenizer", "model", "chat", "evaluation", "conversion") if name in __all__ else ():
            if hasattr(module := import_module(f".{home}", __name__), name):
                return getattr(module, name)
        raise AttributeError(f"module 'ggmlkit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
