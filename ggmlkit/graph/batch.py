"""What one pass over a graph is given: named inputs, and the sequences that they belong to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..quant import Array, Floats

if TYPE_CHECKING:
    from .cache import Cache

TOKENS = "tokens"
POSITIONS = "positions"
TYPES = "types"  # 1 in the second text of a pair, for a model that tells them apart
COUNTS = "counts"  # 1 for the tokens that are pooled
# A token among several texts that lie end to end. Each text starts at position 0.
PACKED = np.dtype([(name, np.int32) for name in (TOKENS, POSITIONS, TYPES, COUNTS)])
HISTORY = 8  # the most tokens before a span that a node may look at


class Shown(NamedTuple):
    """Consecutive tokens that stand for a picture, or for a tile or a line of one."""

    start: int  # in the sequence
    rows: Floats  # what its tower made of it, in place of their embeddings
    columns: int  # of the grid that they lie in
    digest: bytes  # of the picture

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    cache: "Cache | None"  # None for a whole sequence, of which nothing is kept
    places: range  # in the sequence
    length: int  # of the sequence, once all that is being fed is in it
    before: Sequence[int] = ()  # the last `HISTORY` tokens before it
    pictures: Sequence[Shown] = ()  # all those of the sequence

    def overlaps(self) -> Iterator[tuple[Shown, slice, Floats]]:
        """Each picture that it has tokens of, which of its tokens those are, and their rows."""
        for shown in self.pictures:
            first = max(shown.start, self.places.start)
            stop = min(shown.stop, self.places.stop)
            if first < stop:
                own = slice(first - self.places.start, stop - self.places.start)
                yield shown, own, shown.rows[first - shown.start : stop - shown.start]

    def coordinates(self, lag: int = 0) -> Array:
        """The time, row and column of each token. For text they are equal.

        A picture takes as many positions as its longer side has tokens.
        """
        places = np.array(self.places) - lag
        found = np.repeat(places[:, None], 3, axis=1)
        for shown in self.pictures:
            count = len(shown.rows)
            is_inside = (shown.start <= places) & (places < shown.stop)
            numbers = places[is_inside] - shown.start
            found[is_inside] -= numbers[:, None]
            found[is_inside, 1:] += np.stack(np.divmod(numbers, shown.columns), axis=1)
            found[places >= shown.stop] += max(count // shown.columns, shown.columns) - count
        return found


def inputs_of(packed: Array) -> dict[str, Array]:
    return {name: packed[name] for name in PACKED.names or ()}


@dataclass(frozen=True)
class Batch:
    """Some tokens of one sequence, or the next token of each of several."""

    inputs: Mapping[str, Any]  # each has an id or a row for each token
    spans: Sequence[Span]
    outputs: int  # how many of the last tokens need their outputs

    @classmethod
    def of(cls, tokens: Sequence[int], spans: Sequence[Span], outputs: int) -> "Batch":
        positions = [place for span in spans for place in span.places]
        return cls({TOKENS: tokens, POSITIONS: positions}, spans, outputs)

    @classmethod
    def whole(cls, tokens: Sequence[int] | Array) -> "Batch":
        """One sequence from its start, with no cache: ids, or `PACKED` texts."""
        sequence = np.asarray(tokens)
        count = len(sequence)
        spans = [Span(None, range(count), count)]
        if sequence.dtype == PACKED:
            return cls(inputs_of(sequence), spans, count)
        return cls.of(sequence.tolist(), spans, count)

    def __len__(self) -> int:
        return len(self.inputs[POSITIONS])

    def tokens_back(self, distance: int) -> Array:
        """For each token, the one that stands so far before it, or -1 if there is none."""

        def shifted(span: Span, tokens: Array) -> Array:
            known = np.array([*[-1] * distance, *span.before, *tokens], np.int64)
            return known[len(span.before) :][: len(tokens)]

        tokens = np.array(self.inputs[TOKENS], np.int64)
        return self.by_span(shifted, tokens) if distance else tokens

    def numbers(self, name: str, usual: int = 0) -> Array:
        """An input of whole numbers, which plain ids may lack."""
        given = self.inputs.get(name)
        return np.full(len(self), usual) if given is None else np.asarray(given)

    def column(self, name: str) -> Array:
        """An input as float32 [tokens, 1]."""
        return np.array(self.inputs[name], np.float32)[:, None]

    def by_span(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """The rows that a function gives for each span and its rows of the arrays."""
        parts = [np.split(array, len(self.spans)) for array in arrays]
        return np.concatenate([function(*each) for each in zip(self.spans, *parts)])
