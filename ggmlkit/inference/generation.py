"""Drawn tokens as text."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import tee
from typing import Any

from ..arguments import texts
from ..text.channels import Channels
from ..text.stopping import StopStrings
from ..text.tool_calls import Call, tool_calls
from .decoding import Decoding


def token_limit(prompt_length: int, max_tokens: int | None, steps: int | None) -> int | None:
    """The new tokens that both limits allow. The last step's token is printed but never run."""
    if steps is None or steps <= 0:
        return max_tokens
    allowed = max(0, steps + 1 - prompt_length)
    return min(allowed, steps if max_tokens is None else max_tokens)


class Generation(Iterator[str]):
    """Text as it is generated. `tokens` and `logprobs` grow with it."""

    def __init__(
        self,
        decoding: Decoding,
        stop: str | Sequence[str],
        *,
        is_reply: bool = False,
        tools: Sequence[Any] = (),
    ) -> None:
        self.prompt_tokens = decoding.prompt
        self.tokens: list[int] = []
        self.logprobs: list[dict[str, Any]] = []
        # At its end: "stop_token", "stop_text", "length", "context" or "interrupted".
        self.stopped_by: str | None = None
        self._decoding = decoding
        self._tools = tools
        self._read = ""
        self._is_whole = False
        self._stop = StopStrings(texts("stop", stop))
        self._channels = Channels(decoding.runner.checkpoint.require_vocabulary())
        tokenizer = decoding.runner.tokenizer
        ids = self._channels.reply(self._ids()) if is_reply else self._ids()
        at_start = is_reply or not tokenizer.decode(decoding.prompt[:8])
        self._pieces: Iterator[str] = self._stop.cut(tokenizer.stream(ids, at_start=at_start))

    def __next__(self) -> str:
        try:
            piece = next(self._pieces)
        except StopIteration:
            self._finish()
            raise
        self._read += piece
        return piece

    @property
    def text(self) -> str:
        """All of it. Whatever has not been generated yet is now, and can still be iterated over."""
        return self._read + "".join(self._ahead())

    @property
    def thinking(self) -> str:
        """What a reply has had so far in channels that are not for the reader."""
        return self._channels.thinking

    @property
    def tool_calls(self) -> list[Call]:
        """Each with a "name" and "arguments". Like `text`, it generates all that is left."""
        self._complete()
        return self.split_at_calls()[1]

    def split_at_calls(self) -> tuple[str, list[Call]]:
        """What the caller has had of it before its tool calls, and those that are whole."""
        tokenizer = self._decoding.runner.tokenizer
        calls, start = tool_calls(tokenizer.spelled_out(self.tokens), self._tools)
        if not calls:
            return self.given_text, []
        before = tokenizer.encode(tokenizer.spelled_out(self.tokens)[:start], special=True)
        channels = Channels(self._decoding.runner.checkpoint.require_vocabulary())
        return tokenizer.decode(channels.reply(before)).strip(), calls

    @property
    def given_text(self) -> str:
        """What the caller has had of it, by iterating or as `text`."""
        return self.text if self._is_whole else self._read

    def interrupt(self) -> None:
        """Its cache is about to serve another."""
        if not self._is_whole:
            self._pieces = iter(())
            self.stopped_by = self.stopped_by or "interrupted"

    @staticmethod
    def complete_together(generations: Sequence["Generation"], together: int) -> None:
        """Their texts are read in turn, so one that meets its stop text makes room for the next."""
        batch = deque(generation._decoding for generation in generations)
        for decoding in batch:
            decoding.batch = batch
        waiting = deque(generation._ahead() for generation in generations)
        reading: list[Iterator[str]] = []
        while waiting or reading:
            while waiting and len(reading) < together:
                reading.append(waiting.popleft())
            reading = [pieces for pieces in reading if next(pieces, None) is not None]

    def _ids(self) -> Iterator[int]:
        try:
            for token, logprobs in self._decoding:
                self.tokens.append(token)
                if logprobs:
                    self.logprobs.append(logprobs)
                yield token
        except (Exception, KeyboardInterrupt):
            self.stopped_by = "interrupted"
            raise
        self.stopped_by = self._decoding.stopped_by

    def _complete(self) -> None:
        deque(self._ahead(), maxlen=0)

    def _ahead(self) -> Iterator[str]:
        """The pieces that are left, which can then still be iterated over."""
        self._pieces, ahead = tee(self._pieces)
        yield from ahead
        self._is_whole = True
        self._finish()

    def _finish(self) -> None:
        self.stopped_by = "stop_text" if self._stop.found else self.stopped_by or "stop_token"
        self._decoding.stop(self.stopped_by)
