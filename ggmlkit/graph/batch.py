"""What one pass over a graph is given: named inputs, and the sequences that they belong to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..quant import Array

if TYPE_CHECKING:
    from .cache import Cache

TOKENS = "tokens"
PREVIOUS_TOKENS = "previous_tokens"  # -1 at the start of a sequence
POSITIONS = "positions"


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    cache: "Cache | None"  # None for a whole sequence, of which nothing is kept
    places: range  # in the sequence
    length: int  # of the sequence, once all that is being fed is in it


@dataclass(frozen=True)
class Batch:
    """Some tokens of one sequence, or the next token of each of several."""

    inputs: Mapping[str, Sequence[int]]  # each has an item for each token
    spans: Sequence[Span]
    outputs: int  # how many of the last tokens need their outputs

    @classmethod
    def of(
        cls, tokens: Sequence[int], previous: Sequence[int], spans: Sequence[Span], outputs: int
    ) -> "Batch":
        positions = [place for span in spans for place in span.places]
        inputs = {TOKENS: tokens, PREVIOUS_TOKENS: previous, POSITIONS: positions}
        return cls(inputs, spans, outputs)

    @classmethod
    def whole(cls, tokens: Sequence[int]) -> "Batch":
        """One sequence from its start, with no cache."""
        count = len(tokens)
        return cls.of(tokens, [-1, *tokens[:-1]], [Span(None, range(count), count)], count)

    def __len__(self) -> int:
        return len(self.inputs[TOKENS])

    def column(self, name: str) -> Array:
        """An input as float32 [tokens, 1]."""
        return np.array(self.inputs[name], np.float32)[:, None]

    def by_span(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """The rows that a function gives for each span and its rows of the arrays."""
        parts = [np.split(array, len(self.spans)) for array in arrays]
        return np.concatenate([function(*each) for each in zip(self.spans, *parts)])
