"""Drawing the tokens that follow a prompt, alone or in company."""

from collections import deque
from collections.abc import Container, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..quant import Floats
from ..text.sampling import Sampler, log_softmax
from ..text.tokenizer import Tokenizer
from .state import State, feed_together


class Drawn(NamedTuple):
    token: int
    logprobs: dict[str, Any] | None


def _logprobs(logits: Floats, token: int, count: int, tokenizer: Tokenizer) -> dict[str, Any]:
    logs, rank = log_softmax(logits), min(max(1, count), len(logits))
    contenders = np.flatnonzero(logs >= np.partition(logs, -rank)[-rank])
    best = contenders[np.argsort(-logs[contenders], kind="stable")][:count].tolist()
    top = [{"id": index, "token": tokenizer.spelling(index), "logprob": float(logs[index])} for index in best]
    return {"id": token, "logprob": float(logs[token]), "top": top}


class Decoding:
    """One sequence's part. In company it may draw tokens before they are asked for."""

    def __init__(
        self, state: State, prompt: list[int], sampler: Sampler, stop_ids: Container[int], limit: int | None,
        logprobs: int | None,
    ) -> None:  # fmt: skip
        for name, count in (("max_tokens", limit), ("logprobs", logprobs)):
            if count is not None and count < 0:
                raise UsageError(f"{name} cannot be {count}. Give 0 or more.")
        if limit != 0:
            state._model._require_room(len(prompt))
        self.model, self.prompt = state._model, prompt
        self.company: deque[Decoding] = deque()  # the unfinished ones that it is decoded with, itself included
        self.stopped_by: str | None = None
        self._state, self._sampler, self._stop_ids = state, sampler, stop_ids
        self._left, self._logprobs = limit, logprobs
        self._waiting: list[int] = []  # to be fed. Empty until it has begun
        self._drawn: deque[Drawn] = deque()

    def __iter__(self) -> Iterator[Drawn]:
        while self._drawn or not self.stopped_by:
            if self._drawn:
                yield self._drawn.popleft()
            else:
                self._step_company()

    def stop(self, cause: str) -> None:
        """It lets go of its cache."""
        if not self.stopped_by:
            self.stopped_by, self._state = cause, State(self.model)
            if self.company:
                self.company.remove(self)

    def _begin(self) -> None:
        """What the cache already holds of the prompt is kept. The last token runs again, for its logits."""
        known = zip(self._state._tokens, self.prompt[:-1])
        self._state.rewind(next((n for n, (a, b) in enumerate(known) if a != b), len(self.prompt) - 1))
        self._waiting = self.prompt[len(self._state._tokens) :]
        self._sampler.begin()
        self._check_limits()

    def _check_limits(self) -> None:
        if self._left == 0:
            self.stop("length")
        elif len(self._state._tokens) + len(self._waiting) > self.model.context_length:
            self.stop("context")

    def _draw(self, logits: Floats) -> None:
        token = self._sampler(logits, self._state._tokens)
        if token in self._stop_ids:
            self.stop("stop_token")
            return
        logprobs = None if self._logprobs is None else _logprobs(logits, token, self._logprobs, self.model.tokenizer)
        self._drawn.append(Drawn(token, logprobs))
        self._waiting, self._left = [token], None if self._left is None else self._left - 1
        self._check_limits()

    def _step_company(self) -> None:
        """A token for each of its first members. Prompts are fed one by one, as they would be alone."""
        members = list(islice(self.company, self.model._backend.most_sequences)) or [self]
        for member in members:
            if not member._waiting:
                member._begin()
        members = [member for member in members if not member.stopped_by]
        logits = {each._state: each._state.feed(each._waiting) for each in members if len(each._waiting) > 1}
        logits |= feed_together({each._state: each._waiting[0] for each in members if len(each._waiting) == 1})
        for member in members:
            member._draw(logits[member._state])
