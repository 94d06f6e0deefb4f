"""What every reader produces and every writer and backend consumes."""

from .checkpoint import Checkpoint, assumed
from .files import File, Range
from .tensor import Tensor
from .vocabulary import TokenType, Vocabulary

__all__ = ["Checkpoint", "File", "Range", "Tensor", "TokenType", "Vocabulary", "assumed"]
