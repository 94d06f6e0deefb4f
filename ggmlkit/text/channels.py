"""Replies that come in channels, of which some hold the model's thinking and are not for the
reader.

gpt-oss   <|channel|>analysis<|message|>THINKING<|end|>
          <|start|>assistant<|channel|>final<|message|>REPLY
Gemma 4   <|channel>thought THINKING<channel|>REPLY
"""

from collections.abc import Iterable, Iterator

from ..checkpoint import Vocabulary
from .tokenizer import Tokenizer

HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
BRACKETS = ("<|channel>", "<channel|>")


def has_markers(vocabulary: Vocabulary, markers: tuple[str, ...]) -> bool:
    return all(marker in vocabulary.ids for marker in markers)


class Channels:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = Tokenizer(vocabulary)
        self._thinking: list[int] = []

    @property
    def thinking(self) -> str:
        text = self._tokenizer.decode(self._thinking)
        return text.removeprefix("thought\n") if has_markers(self._vocabulary, BRACKETS) else text

    def reply(self, ids: Iterable[int]) -> Iterator[int]:
        """The ids that are for the reader."""
        if has_markers(self._vocabulary, HARMONY):
            return self._by_headers(ids)
        return self._outside_brackets(ids) if has_markers(self._vocabulary, BRACKETS) else iter(ids)

    def _by_headers(self, ids: Iterable[int]) -> Iterator[int]:
        start, channel, message, end = (self._vocabulary.ids[marker] for marker in HARMONY)
        header: list[int] | None = None
        is_final = True
        for token in ids:
            if token == end and is_final:
                return
            if token in (start, channel, end):
                header = []
            elif token == message:
                is_final = header is None or self._tokenizer.decode(header).split()[:1] in (
                    [],
                    ["final"],
                )
                header = None
            elif header is not None:
                header.append(token)
            elif is_final:
                yield token
            else:
                self._thinking.append(token)

    def _outside_brackets(self, ids: Iterable[int]) -> Iterator[int]:
        opening, closing = (self._vocabulary.ids[marker] for marker in BRACKETS)
        inside = False
        for token in ids:
            if token in (opening, closing):
                inside = token == opening
            elif inside:
                self._thinking.append(token)
            else:
                yield token
