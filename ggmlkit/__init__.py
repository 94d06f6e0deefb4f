"""Open, explain, convert and run model weight files. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from .checkpoint import Checkpoint, Tensor
from .errors import DamagedError, Error, UnsupportedError, UsageError
from .inspection import inspect, verify
from .loading import load

__version__ = "0.1.0"

__all__ = [
    "Chat",
    "Checkpoint",
    "Conversion",
    "DamagedError",
    "Error",
    "Explanation",
    "Finding",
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
    "explain",
    "inspect",
    "load",
    "perplexity",
    "verify",
]

# What computes is imported on first use, which makes `inspect` start sooner.
_HOMES = {
    "Chat": ".inference.chat",
    "Conversion": ".conversion",
    "Explanation": ".comparison.explaining",
    "Finding": ".comparison.explaining",
    "Generation": ".inference",
    "Model": ".inference",
    "Perplexity": ".comparison.perplexity",
    "State": ".inference",
    "Tokenizer": ".text.tokenizer",
    "convert": ".conversion",
    "diff": ".comparison.diff",
    "explain": ".comparison.explaining",
    "perplexity": ".comparison.perplexity",
}

if TYPE_CHECKING:
    from .comparison.diff import diff
    from .comparison.explaining import Explanation, Finding, explain
    from .comparison.perplexity import Perplexity, perplexity
    from .conversion import Conversion, convert
    from .inference import Generation, Model, State
    from .inference.chat import Chat
    from .text.tokenizer import Tokenizer
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'ggmlkit' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
