"""torch.save's files, read and written without torch."""

from .read import Saved, read_saved, sniff
from .write import write_saved

__all__ = ["Saved", "read_saved", "sniff", "write_saved"]
