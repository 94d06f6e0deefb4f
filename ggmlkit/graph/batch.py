"""What one pass over a graph is given: named inputs, and the sequences that they belong to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..quant import Array

if TYPE_CHECKING:
    from .cache import Cache

TOKENS = "tokens"
POSITIONS = "positions"
HISTORY = 8  # the most tokens before a span that a node may look at


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    cache: "Cache | None"  # None for a whole sequence, of which nothing is kept
    places: range  # in the sequence
    length: int  # of the sequence, once all that is being fed is in it
    before: Sequence[int] = ()  # the last `HISTORY` tokens before it


@dataclass(frozen=True)
class Batch:
    """Some tokens of one sequence, or the next token of each of several."""

    inputs: Mapping[str, Sequence[int]]  # each has an item for each token
    spans: Sequence[Span]
    outputs: int  # how many of the last tokens need their outputs

    @classmethod
    def of(cls, tokens: Sequence[int], spans: Sequence[Span], outputs: int) -> "Batch":
        positions = [place for span in spans for place in span.places]
        return cls({TOKENS: tokens, POSITIONS: positions}, spans, outputs)

    @classmethod
    def whole(cls, tokens: Sequence[int]) -> "Batch":
        """One sequence from its start, with no cache."""
        count = len(tokens)
        return cls.of(tokens, [Span(None, range(count), count)], count)

    def __len__(self) -> int:
        return len(self.inputs[TOKENS])

    def tokens_back(self, distance: int) -> Array:
        """For each token, the one that stands so far before it, or -1 if there is none."""

        def shifted(span: Span, tokens: Array) -> Array:
            known = np.array([*[-1] * distance, *span.before, *tokens], np.int64)
            return known[len(span.before) :][: len(tokens)]

        tokens = np.array(self.inputs[TOKENS], np.int64)
        return self.by_span(shifted, tokens) if distance else tokens

    def column(self, name: str) -> Array:
        """An input as float32 [tokens, 1]."""
        return np.array(self.inputs[name], np.float32)[:, None]

    def by_span(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """The rows that a function gives for each span and its rows of the arrays."""
        parts = [np.split(array, len(self.spans)) for array in arrays]
        return np.concatenate([function(*each) for each in zip(self.spans, *parts)])
