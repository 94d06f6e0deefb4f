"""Text to ids and back.

The library that made a kind of vocabulary also runs it, so the ids are its ids.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from ..arguments import checked, token_ids
from ..checkpoint import TokenType, Vocabulary
from ..checkpoint.vocabulary import SPACE, SPACED, unspell
from ..errors import DamagedError, UsageError
from . import added_tokens, bpe, sentencepiece
from .endings import special_ids, spelled_as_ends

Encoder = Callable[[str], list[int]]
_SURROGATES = re.compile("[\ud800-\udfff]")


def _tiktoken(vocabulary: Vocabulary) -> Encoder:
    import tiktoken

    ranks = {unspell(token): rank for token, rank in vocabulary.of_type(TokenType.NORMAL).items()}
    if not all(bytes([byte]) in ranks for byte in range(256)):
        raise DamagedError(f"{vocabulary.origin} lacks tokens for some bytes. Take a sound copy.")
    try:
        encoding = tiktoken.Encoding(
            "", pat_str=vocabulary.splits[0], mergeable_ranks=ranks, special_tokens={}
        )
    except ValueError as error:
        raise DamagedError(
            f"tiktoken rejects {vocabulary.origin}: {error}. Take a sound copy."
        ) from None
    return lambda text: encoding.encode(text, disallowed_special=())


_ENGINES = {"sentencepiece": sentencepiece.encoder, "ranks": _tiktoken}


def _engine(vocabulary: Vocabulary) -> Encoder:
    if vocabulary.as_llama_cpp:  # which takes these for control tokens, whatever the file says
        ends = {
            index
            for index in spelled_as_ends(vocabulary)
            if vocabulary.types[index] == TokenType.USER_DEFINED
        }
        types = (
            TokenType.CONTROL if index in ends else kind
            for index, kind in enumerate(vocabulary.types)
        )
        vocabulary = replace(vocabulary, types=tuple(types)) if ends else vocabulary
    by_merges = bpe.ORIGINAL in vocabulary.originals or vocabulary.merges or vocabulary.normalisers
    return (bpe.encoder if by_merges else _ENGINES.get(vocabulary.kind, bpe.encoder))(vocabulary)


class Tokenizer:
    @checked
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def __len__(self) -> int:
        return len(self._vocabulary)

    @cached_property
    def _encoder(self) -> Encoder:
        return _engine(self._vocabulary)

    @cached_property
    def _spaceless(self) -> Encoder:
        return _engine(replace(self._vocabulary, add_space=False))

    @cached_property
    def _added(self) -> dict[str, int]:
        """The tokens that we find in text ourselves. A library finds those of its own file."""
        vocabulary = self._vocabulary
        added = vocabulary.as_matched().of_type(TokenType.USER_DEFINED)
        if bpe.ORIGINAL in vocabulary.originals or not added:
            return {}
        others = vocabulary.symbols | (
            spelled_as_ends(vocabulary) if vocabulary.as_llama_cpp else set()
        )
        return {token: index for token, index in added.items() if token and index not in others}

    def _encoder_of(self, text: str, *, is_first: bool) -> Encoder:
        vocabulary = self._vocabulary
        is_spaced = (
            vocabulary.single_space
            and text.startswith((" ", SPACE))
            and bpe.ORIGINAL not in vocabulary.originals
        )
        needs_none = is_spaced or not (is_first or vocabulary.space_after_special)
        if vocabulary.kind == "sentencepiece" and vocabulary.add_space and needs_none:
            return self._spaceless
        return self._encoder

    @cached_property
    def _specials(self) -> dict[str, int]:
        return {token: index for token, index in special_ids(self._vocabulary).items() if token}

    @checked
    def encode(self, text: str, *, bos: bool = False, special: bool = False) -> list[int]:
        """Ids for text, in which `<s>` and the like are only text unless `special` is set.

        `bos` puts BOS first, if the model uses one and the text does not begin with it.
        """
        ids = self._ids([text], self._added | self._specials if special else self._added)
        first = self._vocabulary.bos
        is_there = special and ids[:1] == [first]
        if bos and self._vocabulary.add_bos and first is not None and not is_there:
            return [first, *ids]
        return ids

    @cached_property
    def _in_bulk(self) -> Callable[[list[str]], list[list[int]]]:
        vocabulary = self._vocabulary
        if vocabulary.kind in _ENGINES and bpe.ORIGINAL not in vocabulary.originals:
            return lambda texts: [self.encode(text, special=True) for text in texts]
        return bpe.bulk_encoder(vocabulary)

    def encode_all(self, texts: Iterable[str]) -> list[list[int]]:
        """As transformers does: with special tokens found in them, and none added."""
        return self._in_bulk([_SURROGATES.sub("\ufffd", text) for text in texts])

    def encode_continuation(self, text: str, *, special: bool = False) -> list[int]:
        """Ids for text that follows other text, and so gets no space from SentencePiece."""
        if self._vocabulary.kind == "sentencepiece":
            line_end = self.encode("\n")
            after_it = self.encode("\n" + text, special=special)
            if after_it[: len(line_end)] == line_end:
                return after_it[len(line_end) :]
        return self.encode(text, special=special)

    def spelling(self, index: int) -> str:
        """One token as text. A control token has its name, and part of a character is escaped."""
        if index >= len(self._vocabulary):
            return ""
        if self._vocabulary.types[index] == TokenType.CONTROL:
            return self._vocabulary.tokens[index]
        return self._vocabulary.token_bytes(index).decode(errors="backslashreplace")

    def spelled_out(self, ids: Iterable[int]) -> str:
        """The text of ids, with the names of control tokens in it."""
        known = [index for index in ids if index < len(self._vocabulary)]
        return b"".join(map(self._vocabulary.token_bytes, known)).decode(errors="replace")

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Ids for stretches of text and the special ids between them."""
        return self._ids(parts, self._added)

    def _ids(self, parts: Iterable[str | int], whole_tokens: Mapping[str, int]) -> list[int]:
        if self._vocabulary.as_llama_cpp:
            find = added_tokens.longest_first
        else:
            find = added_tokens.leftmost_first
        found: added_tokens.Parts = []
        for part in parts:
            if isinstance(part, str):
                found += find(_SURROGATES.sub("\ufffd", part), whole_tokens)
            else:
                found += [part]
        ids: list[int] = []
        for part in added_tokens.stripped(found, self._vocabulary):
            if isinstance(part, int):
                ids.append(part)
            else:
                try:
                    ids += self._encoder_of(part, is_first=not ids)(part)
                except ValueError as error:  # as when a split pattern backtracks too far
                    raise UsageError(
                        f"the tokenizer cannot encode this text: {error}. "
                        "Break up its longest runs."
                    ) from None
        return ids

    @checked
    def decode(self, ids: Iterable[int]) -> str:
        """The text of ids. Control tokens have none."""
        return "".join(self.stream(token_ids(ids)))

    def stream(self, ids: Iterable[int], *, at_start: bool = True) -> Iterator[str]:
        """The same, as it comes, in whole characters.

        At the start of a text SentencePiece's space is dropped.
        """
        vocabulary = self._vocabulary
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for index in ids:
            if not 0 <= index < len(vocabulary):
                raise UsageError(
                    f"there is no token {index}. Use ids from 0 to {len(vocabulary) - 1}."
                )
            if vocabulary.types[index] == TokenType.CONTROL:
                continue
            spaced = (
                vocabulary.kind in SPACED
                and vocabulary.add_space
                and vocabulary.tokens[index][:1] == SPACE
            )
            text = decoder.decode(vocabulary.token_bytes(index)[at_start and spaced :])
            if text:
                yield text
            at_start = False
        text = decoder.decode(b"", final=True)
        if text:
            yield text
