"""Whole texts as an embedder takes them: behind their prompt, framed, and cut to its limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..checkpoint.vocabulary import FIRST_TEXT, SECOND_TEXT, Frame
from ..errors import UsageError
from . import layouts
from .tokenizer import Tokenizer


class Framed(NamedTuple):
    ids: list[int]
    types: list[int]
    was_cut: bool


def shared_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer of two texts is cut first, as in transformers."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


@dataclass(frozen=True)
class Framing:
    """With the tokenizer's special tokens. The prompt goes before the first text."""

    tokenizer: Tokenizer
    frame: Frame
    prompt: str
    limit: int
    keeps_end: bool

    @cached_property
    def _room(self) -> int:
        room = self.limit - sum(index >= 0 for index, _ in self.frame)
        if room < 1:
            raise UsageError(f"a limit of {self.limit} tokens leaves none for a text. Raise it.")
        return room

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[max(0, len(ids) - length) :] if self.keeps_end else ids[:length]

    def _framed(self, first: list[int], second: list[int]) -> Framed:
        lengths = shared_lengths(len(first), len(second), self._room)
        texts = dict(zip((FIRST_TEXT, SECOND_TEXT), map(self._cut, (first, second), lengths)))
        ids: list[int] = []
        types: list[int] = []
        for index, kind in self.frame:
            part = texts.get(index, [index])
            ids += part
            types += [kind] * len(part)
        return Framed(ids, types, len(first) + len(second) > self._room)

    def singles(self, texts: Sequence[str]) -> list[Framed]:
        encoded = self.tokenizer.encode_all(self.prompt + text for text in texts)
        return [self._framed(ids, []) for ids in encoded]

    def pairs(self, query: str, texts: Sequence[str]) -> list[Framed]:
        first, *seconds = self.tokenizer.encode_all([self.prompt + query, *texts])
        return [self._framed(first, second) for second in seconds]

    @cached_property
    def prompt_length(self) -> int:
        """With the special tokens before it."""
        if not self.prompt:
            return 0
        return len(self.singles([""])[0].ids) - (self.frame[-1][0] >= 0)


@dataclass(frozen=True)
class Templating(Framing):
    """With a chat template, which has the prompt. Its end is kept when a text is cut."""

    layout: layouts.Layout

    @cached_property
    def _ending(self) -> list[int]:
        """The tokens in which any texts end."""
        slots = len(self.layout) - 1
        examples = (layouts.filled(self.layout, [text] * slots) for text in ("0", "1 2 3 4"))
        first, second = (ids[::-1] for ids in self.tokenizer.encode_all(examples))
        differing = (n for n, pair in enumerate(zip(first, second)) if pair[0] != pair[1])
        return first[: next(differing, 0)][::-1]

    def _whole(self, ids: list[int]) -> Framed:
        kept = self._cut(ids, self.limit)
        if len(ids) > self.limit and self._ending:
            kept[-len(self._ending) :] = self._ending[-self.limit :]
        return Framed(kept, [0] * len(kept), len(ids) > self.limit)

    def _filled(self, cases: Sequence[Sequence[str]]) -> list[Framed]:
        encoded = self.tokenizer.encode_all(layouts.filled(self.layout, each) for each in cases)
        return list(map(self._whole, encoded))

    def singles(self, texts: Sequence[str]) -> list[Framed]:
        return self._filled([[text] for text in texts])

    def pairs(self, query: str, texts: Sequence[str]) -> list[Framed]:
        return self._filled([[query, text] for text in texts])
