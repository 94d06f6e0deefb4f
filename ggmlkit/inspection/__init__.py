"""What a model is, and whether it is whole. These return data, as JSON holds it."""

from .summary import inspect
from .verification import verify

__all__ = ["inspect", "verify"]
