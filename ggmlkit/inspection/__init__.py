"""What a model is, whether it is whole, and how it differs from another. These return data, as JSON holds it."""

from .comparison import diff
from .summary import inspect
from .verification import verify

__all__ = ["diff", "inspect", "verify"]
