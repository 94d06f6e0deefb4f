"""Drawn tokens as text."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import tee
from typing import Any

from ..arguments import require
from ..text.channels import Channels
from ..text.stopping import StopStrings
from .decoding import Decoding


def token_limit(prompt_length: int, max_tokens: int | None, steps: int | None) -> int | None:
    """The new tokens that both limits allow. The last step's token is printed but never run."""
    if steps is None or steps <= 0:
        return max_tokens
    return min(max(0, steps + 1 - prompt_length), steps if max_tokens is None else max_tokens)


class Generation(Iterator[str]):
    """Text as it is generated. `tokens` and `logprobs` grow with it, and `stopped_by` is set at its end."""

    def __init__(self, decoding: Decoding, stop: str | Sequence[str], *, fresh_text: bool = False) -> None:
        self._decoding, model = decoding, decoding.model
        self.prompt_tokens = decoding.prompt
        self.tokens: list[int] = []
        self.logprobs: list[dict[str, Any]] = []
        self._read, self._begun, self._whole = "", False, False
        self.stopped_by: str | None = None  # "stop_token", "stop_text", "length", "context" or "interrupted"
        self._stop = StopStrings(stop if isinstance(stop, str) else [require("stop", text, str) for text in stop])
        self._channels = Channels(model.checkpoint.require_vocabulary())
        ids = self._channels.reply(self._ids()) if fresh_text else self._ids()
        at_start = fresh_text or not model.tokenizer.decode(decoding.prompt[:8])
        self._pieces: Iterator[str] = self._stop.cut(model.tokenizer.stream(ids, at_start=at_start))

    def _ids(self) -> Iterator[int]:
        try:
            for token, logprobs in self._decoding:
                self.tokens.append(token)
                self.logprobs += [logprobs] if logprobs else []
                yield token
        except (Exception, KeyboardInterrupt):
            self.stopped_by = "interrupted"
            raise
        self.stopped_by = self._decoding.stopped_by

    @property
    def text(self) -> str:
        """What has been iterated over so far. Before that begins, all of it, which is generated now."""
        return self._read if self._begun else "".join(self._ahead())

    def _ahead(self) -> Iterator[str]:
        """All its pieces, which can then still be iterated over."""
        self._pieces, ahead = tee(self._pieces)
        yield from ahead
        self._whole = True
        self._settle()

    def _settle(self) -> None:
        self.stopped_by = "stop_text" if self._stop.found else self.stopped_by or "stop_token"
        self._decoding.stop(self.stopped_by)

    def _interrupt(self) -> None:
        """Its cache is about to serve another."""
        if not self._whole:
            self._pieces, self.stopped_by = iter(()), self.stopped_by or "interrupted"

    @property
    def _seen(self) -> str:
        """What the caller has had of it, in either way."""
        return self.text if self._whole else self._read

    @property
    def thinking(self) -> str:
        """What a reply has had so far in channels that are not for the reader. `text` leaves it out."""
        return self._channels.thinking

    def __next__(self) -> str:
        self._begun = True
        try:
            piece = next(self._pieces)
        except StopIteration:
            self._settle()
            raise
        self._read += piece
        return piece


def complete_together(generations: Sequence[Generation], together: int) -> None:
    """Their texts are read in turn as they come, so that one which meets its stop text makes room for the next."""
    company = deque(generation._decoding for generation in generations)
    for decoding in company:
        decoding.company = company
    waiting, reading = deque(generation._ahead() for generation in generations), list[Iterator[str]]()
    while waiting or reading:
        reading += [waiting.popleft() for _ in range(min(len(waiting), together - len(reading)))]
        reading = [pieces for pieces in reading if next(pieces, None) is not None]
