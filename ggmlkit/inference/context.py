"""One sequence and its cache; and several, which take a step together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ..errors import UsageError
from ..graph import Batch, Span
from ..graph.batch import HISTORY, Shown
from ..quant import Floats
from .runner import Runner


class Context:
    def __init__(self, runner: Runner, pictures: Sequence[Shown] = ()) -> None:
        self.runner = runner
        self.pictures = pictures  # of the whole sequence, also where it is not yet fed
        self.cache = runner.backend.new_cache()
        self.tokens: list[int] = []
        self._cached = 0  # how many of them the cache holds. The rest are computed again
        self._is_long = False  # whether it holds them with LongRoPE's long frequencies

    def feed(self, tokens: list[int]) -> Floats:
        """Append tokens, and return the last one's result."""
        *_, last_batch = self.advance(tokens, skip=len(tokens) - 1)
        result: Floats = last_batch[0]
        return result

    def feed_all(self, tokens: list[int]) -> Floats:
        """Append tokens, and return a row for each."""
        self.runner.require_room(len(tokens))
        rows = np.empty((len(tokens), self.runner.width), np.float32)
        done = 0
        for batch in self.advance(tokens):
            rows[done : done + len(batch)] = batch
            done += len(batch)
        return rows

    def rows(self, tokens: Iterable[int], *, skip: int = 0) -> Iterator[Floats]:
        """`advance`, token by token."""
        for batch in self.advance(tokens, skip=skip):
            yield from batch

    def advance(self, tokens: Iterable[int], *, skip: int = 0) -> Iterator[Floats]:
        """Append tokens. Gives each batch's results, without those of the first `skip` tokens."""
        ids = self.runner.valid_ids(tokens)
        if not ids:
            raise UsageError("there are no tokens to run. Give at least one.")
        length = len(self.tokens) + len(ids)
        self._make_room(length)
        if self.cache.states.arrays and len(ids) > 1:
            # A later rewind mostly goes to where some new text began.
            for _ in self._run([], first_wanted=length, length=length):
                pass
            self.cache.states.save()
        yield from self._run(ids, first_wanted=len(self.tokens) + skip, length=length)

    def rewind(self, length: int) -> None:
        del self.tokens[length:]
        self._cached = min(self._cached, len(self.tokens))

    def show(self, pictures: Sequence[Shown]) -> None:
        """Tokens do not tell pictures apart, so it forgets all from the first that differs."""
        old, new = (
            {(each.start, each.digest) for each in own} for own in (self.pictures, pictures)
        )
        self.rewind(min((start for start, _ in old ^ new), default=len(self.tokens)))
        self.pictures = pictures

    def fork(self) -> "Context":
        other = Context(self.runner, self.pictures)
        other.cache.copy_from(self.cache)
        other.tokens = self.tokens.copy()
        other._cached = self._cached
        other._is_long = self._is_long
        return other

    @staticmethod
    def feed_together(tokens: Mapping["Context", int]) -> dict["Context", Floats]:
        """Append one token to each context of one model, in one pass over the weights."""
        results = {}
        ready = []
        for context, token in tokens.items():
            context._make_room(len(context.tokens) + 1)
            if context._cached == len(context.tokens):
                ready.append(context)
            else:
                results[context] = context.feed([token])
        if not ready:
            return results
        ids = [tokens[context] for context in ready]
        spans = [context._begin(1, context._cached + 1) for context in ready]
        rows = ready[0].runner.run(Batch.of(ids, spans, len(ready)))
        for context, row in zip(ready, rows):
            context._finish([tokens[context]])
            results[context] = row
        return results

    def _make_room(self, length: int) -> None:
        """Get the cache ready to hold that many tokens. It may have to forget some first."""
        self.runner.require_room(length)
        is_long = self.runner.graph.is_long(length)
        usable = self._cached if is_long == self._is_long else 0
        self._cached = self.cache.resume(usable)
        self._is_long = is_long
        self.cache.reserve(self._cached, length)

    def _run(self, ids: list[int], *, first_wanted: int, length: int) -> Iterator[Floats]:
        """The tokens that the cache lacks, and then the new ones."""
        sequence = self.tokens + ids
        while self._cached < len(sequence):
            stop = self._batch_end(len(sequence))
            tokens = sequence[self._cached : stop]
            wanted = min(len(tokens), max(0, stop - first_wanted))
            span = self._begin(len(tokens), length)
            rows = self.runner.run(Batch.of(self._looked_up(tokens, span), [span], wanted))
            self._finish(tokens)
            yield rows

    def _batch_end(self, length: int) -> int:
        stop = min(length, self._cached + self.runner.batch_size)
        for shown in self.pictures if self.runner.keeps_pictures_whole else ():
            if self._cached < shown.start < stop < shown.stop:
                return shown.start
        return stop

    def _looked_up(self, tokens: list[int], span: Span) -> list[int]:
        ids = tokens.copy()
        if self.runner.picture_token is not None:
            for _, own, rows in span.overlaps():
                ids[own] = [self.runner.picture_token] * len(rows)
        return ids

    def _begin(self, count: int, length: int) -> Span:
        self.cache.states.length = None
        before = self.tokens[max(0, self._cached - HISTORY) : self._cached]
        return Span(
            self.cache, range(self._cached, self._cached + count), length, before, self.pictures
        )

    def _finish(self, tokens: list[int]) -> None:
        start = self._cached
        self._cached += len(tokens)
        self.cache.states.length = self._cached
        self.tokens[start : self._cached] = tokens
