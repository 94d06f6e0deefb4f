"""`convert`: choose each tensor's type, recode lazily, and let the target's writer stream the
result.
"""

from .pipeline import convert
from .results import Conversion

__all__ = ["Conversion", "convert"]
