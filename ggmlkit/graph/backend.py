"""What a backend is, and what it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..quant import Floats
from .cache import Cache


@dataclass(frozen=True)
class Batch:
    tokens: Sequence[int]
    previous: Sequence[int]  # the token before each, or -1
    position: int  # of its first token
    outputs: int  # how many of the last tokens need logits
    cache: Cache
    length: int  # of the sequence, once all that is being fed is in it
    abreast: bool = False  # each token is the next of a sequence of its own, and all are at one position


class Backend(Protocol):
    name: str

    def new_cache(self, sequences: int = 1) -> Cache:
        """Sequences that run abreast have one cache, in which each has key/value heads of its own."""

    def run(self, batch: Batch) -> Floats:
        """Add the batch to its cache, which has room, and return logits [outputs, vocabulary]."""
