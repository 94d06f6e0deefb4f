"""Drawing the tokens that follow a prompt, alone or in a batch with others."""

from collections import deque
from collections.abc import Container, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..graph.batch import Shown
from ..quant import Floats
from ..text.sampling import Sampler, log_softmax
from ..text.tokenizer import Tokenizer
from .context import Context


class Drawn(NamedTuple):
    token: int
    logprobs: dict[str, Any] | None


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (ours, theirs) in enumerate(zip(first, second)):
        if ours != theirs:
            return index
    return min(len(first), len(second))


def _logprobs(logits: Floats, token: int, count: int, tokenizer: Tokenizer) -> dict[str, Any]:
    logs = log_softmax(logits)
    rank = min(max(1, count), len(logits))
    contenders = np.flatnonzero(logs >= np.partition(logs, -rank)[-rank])
    best = contenders[np.argsort(-logs[contenders], kind="stable")][:count].tolist()
    top = [
        {"id": index, "token": tokenizer.spelling(index), "logprob": float(logs[index])}
        for index in best
    ]
    return {"id": token, "logprob": float(logs[token]), "top": top}


class Decoding:
    """One sequence's part. In a batch, it may draw tokens before they are asked for."""

    def __init__(
        self,
        context: Context,
        prompt: list[int],
        sampler: Sampler,
        stop_ids: Container[int],
        limit: int | None,
        logprobs: int | None,
        pictures: Sequence[Shown] = (),
    ) -> None:
        for name, count in (("max_tokens", limit), ("logprobs", logprobs)):
            if count is not None and count < 0:
                raise UsageError(f"{name} cannot be {count}. Give 0 or more.")
        if limit != 0:
            context.runner.require_room(len(prompt))
        self.runner = context.runner
        self.prompt = prompt
        # The unfinished ones that it is decoded with, itself included.
        self.batch: deque[Decoding] = deque()
        self.stopped_by: str | None = None
        self._context = context
        self._pictures = pictures
        self._sampler = sampler
        self._stop_ids = stop_ids
        self._tokens_left = limit
        self._logprobs = logprobs
        self._waiting: list[int] = []  # to be fed. Empty until it has begun
        self._drawn: deque[Drawn] = deque()

    def __iter__(self) -> Iterator[Drawn]:
        while self._drawn or not self.stopped_by:
            if self._drawn:
                yield self._drawn.popleft()
            else:
                self._step_batch()

    def stop(self, cause: str) -> None:
        if self.stopped_by:
            return
        self.stopped_by = cause
        self._context = Context(self.runner)  # which lets go of the cache
        if self.batch:
            self.batch.remove(self)

    def _begin(self) -> None:
        """The cache keeps what it has of the prompt. The last token runs again, for its logits."""
        context = self._context
        context.show(self._pictures)
        context.rewind(common_prefix_length(context.tokens, self.prompt[:-1]))
        self._waiting = self.prompt[len(context.tokens) :]
        self._sampler.begin()
        self._check_limits()

    def _check_limits(self) -> None:
        if self._tokens_left == 0:
            self.stop("length")
        elif len(self._context.tokens) + len(self._waiting) > self.runner.context_length:
            self.stop("context")

    def _draw(self, logits: Floats) -> None:
        token = self._sampler(logits, self._context.tokens)
        if token in self._stop_ids:
            self.stop("stop_token")
            return
        logprobs = None
        if self._logprobs is not None:
            logprobs = _logprobs(logits, token, self._logprobs, self.runner.tokenizer)
        self._drawn.append(Drawn(token, logprobs))
        self._waiting = [token]
        if self._tokens_left is not None:
            self._tokens_left -= 1
        self._check_limits()

    def _step_batch(self) -> None:
        """A token for each of its first members. Prompts are fed one by one, as if alone."""
        members = list(islice(self.batch, self.runner.backend.most_sequences)) or [self]
        for member in members:
            if not member._waiting:
                member._begin()
        members = [member for member in members if not member.stopped_by]
        logits = {}
        single_tokens = {}
        for member in members:
            if len(member._waiting) > 1:
                logits[member._context] = member._context.feed(member._waiting)
            else:
                single_tokens[member._context] = member._waiting[0]
        logits |= Context.feed_together(single_tokens)
        for member in members:
            member._draw(logits[member._context])
