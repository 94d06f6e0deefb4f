"""`convert`: choose each tensor's type, recode lazily, and let the target's writer stream the result."""

from .pipeline import Conversion, convert

__all__ = ["Conversion", "convert"]
