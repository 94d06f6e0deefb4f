"""One sequence and its cache; and several, which take a step together."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..arguments import checked, require
from ..errors import UsageError
from ..graph.backend import Batch, Stretch
from ..quant import Floats
from .runner import Runner


class State:
    """One sequence, fed piece by piece."""

    def __init__(self, model: Runner) -> None:
        self._model = model
        self._cache = model._backend.new_cache()
        self._tokens: list[int] = []
        self._cached = 0  # how many of them the cache holds. The rest are computed again
        self._long = False  # whether it holds them with LongRoPE's long frequencies

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._tokens)

    def feed(self, tokens: Iterable[int]) -> Floats:
        """Append tokens, and return the logits of the next one: float32 [vocabulary]."""
        ids = list(require("tokens", tokens, Iterable))
        logits: Floats = list(self._advance(ids, skip=len(ids) - 1))[-1][0]
        return logits

    @checked
    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        del self._tokens[length:]
        self._cached = min(self._cached, len(self._tokens))

    def _forked(self) -> "State":
        other = State(self._model)
        other._cache.copy_from(self._cache)
        other._tokens, other._cached, other._long = self._tokens.copy(), self._cached, self._long
        return other

    def _all_outputs(self, ids: list[int]) -> Floats:
        """One row for each token."""
        self._model._require_room(len(ids))
        rows, done = np.empty((len(ids), self._model._graph.logits.width), np.float32), 0
        for batch in self._advance(ids, skip=0):
            rows[done : done + len(batch)] = batch
            done += len(batch)
        return rows

    def _make_room(self, length: int) -> None:
        """Get the cache ready to hold that many tokens. It may have to forget some first."""
        self._model._require_room(length)
        long = self._model._graph.is_long(length)
        self._cached = self._cache.resume(self._cached if long == self._long else 0)
        self._long = long
        self._cache.reserve(self._cached, length)

    def _advance(self, tokens: Iterable[int], *, skip: int) -> Iterator[Floats]:
        """Each batch's logits, leaving out those of the first `skip` tokens."""
        ids = self._model._checked(tokens)
        if not ids:
            raise UsageError("there are no tokens to run. Give at least one.")
        length = len(self._tokens) + len(ids)
        self._make_room(length)
        if self._cache.states.arrays and len(ids) > 1:  # a later rewind mostly goes to where some new text began
            for _ in self._run([], first_wanted=length, length=length):
                pass
            self._cache.states.save()
        yield from self._run(ids, first_wanted=len(self._tokens) + skip, length=length)

    def _run(self, ids: list[int], *, first_wanted: int, length: int) -> Iterator[Floats]:
        """The tokens that the cache lacks, and then the new ones."""
        model, waiting = self._model, self._tokens[self._cached :] + ids
        for start in range(0, len(waiting), model._batch):
            batch = waiting[start : start + model._batch]
            outputs = min(len(batch), max(0, self._cached + len(batch) - first_wanted))
            logits = model._run(Batch(batch, [self._last, *batch[:-1]], [self._begin(len(batch), length)], outputs))
            self._finish(batch)
            yield logits

    @property
    def _last(self) -> int:
        """The last token in the cache, or -1."""
        return self._tokens[self._cached - 1] if self._cached else -1

    def _begin(self, count: int, length: int) -> Stretch:
        self._cache.states.length = None
        return Stretch(self._cache, range(self._cached, self._cached + count), length)

    def _finish(self, batch: list[int]) -> None:
        start = self._cached
        self._cache.states.length = self._cached = start + len(batch)
        self._tokens[start : self._cached] = batch


def feed_together(tokens: dict[State, int]) -> dict[State, Floats]:
    """Append one token to each state of one model, in one pass over the weights. Returns the logits of each."""
    for state in tokens:
        state._make_room(len(state._tokens) + 1)
    ready: Sequence[State] = [state for state in tokens if state._cached == len(state._tokens)]
    logits = {state: state.feed([token]) for state, token in tokens.items() if state not in ready}
    if ready:
        ids, previous = [tokens[state] for state in ready], [state._last for state in ready]
        stretches = [state._begin(1, state._cached + 1) for state in ready]
        logits |= zip(ready, ready[0]._model._run(Batch(ids, previous, stretches, len(ready))))
        for state in ready:
            state._finish([tokens[state]])
    return logits
