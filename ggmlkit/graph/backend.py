"""What a backend is, and what it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..quant import Floats
from .cache import Cache


class Stretch(NamedTuple):
    """Consecutive tokens of one sequence."""

    cache: Cache
    positions: range
    length: int  # of the sequence, once all that is being fed is in it


@dataclass(frozen=True)
class Batch:
    """Some tokens of one sequence, or the next token of each of several."""

    tokens: Sequence[int]
    previous: Sequence[int]  # the token before each, or -1
    stretches: Sequence[Stretch]
    outputs: int  # how many of the last tokens need logits


class Backend(Protocol):
    name: str
    most_sequences: int  # that one batch can take, and still give each the very logits that it gets alone

    def new_cache(self) -> Cache: ...

    def run(self, batch: Batch) -> Floats:
        """Add the tokens to their caches, which have room, and return logits [outputs, vocabulary]."""
