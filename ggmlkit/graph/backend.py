"""What a backend is, and what it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..quant import Floats
from .cache import Cache


@dataclass(frozen=True)
class Batch:
    tokens: Sequence[int]
    previous: int | None  # the token before the batch
    position: int  # of its first token
    outputs: int  # how many of the last tokens need logits
    cache: Cache
    length: int  # of the sequence, once all that is being fed is in it


class Backend(Protocol):
    name: str

    def new_cache(self) -> Cache: ...

    def run(self, batch: Batch) -> Floats:
        """Add the batch to its cache, which has room, and return logits [outputs, vocabulary]."""
