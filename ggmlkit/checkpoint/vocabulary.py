"""A vocabulary, in one form whichever file it came from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

Kind = Literal["sentencepiece", "bpe", "characters", "ranks", "wordpiece", "unigram", "other"]
SPACE = "\u2581"  # how SentencePiece spells a space
SPACED = ("sentencepiece", "wordpiece", "unigram")  # the kinds whose tokens have that
# The special tokens around one text or two, with these for the texts. Each id has its type.
Frame = tuple[tuple[int, int], ...]
FIRST_TEXT = -1
SECOND_TEXT = -2
ROLES = ("bos", "eos", "unk", "pad")
_ID_LISTS = ("stops", "lstrip", "rstrip", "suppressed")
DEFAULT_TEMPLATE = "default"
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")

# GPT-2 spells each byte as a visible character: itself where it is one, else the next from U+0100.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_SPELL = {byte: 256 + index for index, byte in enumerate(_HIDDEN)}
_UNSPELL = {_SPELL.get(byte, byte): byte for byte in range(256)}


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_SPELL)


def unspell(token: str) -> bytes:
    try:
        return token.translate(_UNSPELL).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode(errors="surrogateescape")


class TokenType(IntEnum):
    """Numbered as SentencePiece and GGUF number them."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    """Tokens are spelled as in GGUF: SentencePiece's pieces, or bytes in GPT-2's visible
    characters.

    sentencepiece merges by `scores`, bpe by the order of `merges`, and ranks (tiktoken) by the
    lowest id. Gemma 4's pieces have both, and the merges decide. characters is bpe whose tokens are
    plain text. wordpiece takes the longest token that fits, and has a space before those that start
    a word. unigram takes the likeliest split by `scores`. Any other kind can be listed and copied,
    but cannot encode.
    """

    kind: Kind
    tokens: tuple[str, ...] = field(repr=False)
    types: tuple[int, ...] = field(repr=False)
    scores: tuple[float, ...] = field(default=(), repr=False)
    merges: tuple[str, ...] = field(default=(), repr=False)  # "left right"
    splits: tuple[str, ...] = ()  # patterns that cut text into words, applied in turn
    whole_words: bool = False  # a word that is a token is taken without merging
    nfc: bool = False  # text is first brought to Unicode's composed form
    bos: int | None = None
    eos: int | None = None
    unk: int | None = None
    pad: int | None = None
    stops: tuple[int, ...] = ()  # ids besides BOS and EOS that end a reply
    add_bos: bool = True
    add_space: bool = True  # sentencepiece: a space goes before the text
    space_after_special: bool = True  # and before text that follows a special token
    chat_template: str | None = field(default=None, repr=False)
    # Rules of the original that the fields above cannot hold, in words. Only `originals` keeps
    # them.
    extra_rules: tuple[str, ...] = ()
    originals: Mapping[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    origin: str = field(default="", compare=False)  # for messages
    # Its own file, then those that were read with it.
    files: tuple[Path, ...] = field(default=(), compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    # Other chat templates, by name.
    named_templates: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    single_space: bool = False  # sentencepiece: no space is added before text that starts with one
    add_eos: bool = False  # for whole texts, as in training. A prompt gets none
    lstrip: tuple[int, ...] = ()  # ids that take the white space before them
    rstrip: tuple[int, ...] = ()  # and after them
    # Like `extra_rules`, but they change ids only in rare texts.
    minor_rules: tuple[str, ...] = field(default=(), compare=False)
    # User-defined pieces that SentencePiece finds by itself, and so with no space after them.
    symbols: frozenset[int] = field(default=frozenset(), repr=False, compare=False)
    # Where that and the tokenizers library differ.
    as_llama_cpp: bool = field(default=False, compare=False)
    normalisers: tuple[
        str, ...
    ] = ()  # changes to the text before it is split, as named in text/normalisers.py
    drops_spaces: bool = False  # white space parts words, and gets no token
    # What its GGUF calls the way in which it splits.
    rule_name: str = field(default="", compare=False)
    suppressed: tuple[int, ...] = field(default=(), repr=False)  # ids that are never sampled
    character_map: bytes = field(default=b"", repr=False)  # unigram: SentencePiece's normaliser
    # For an embedder: around a text, if that is more than BOS and EOS; and around a pair.
    frame: Frame = field(default=(), repr=False, compare=False)
    pair_frame: Frame = field(default=(), repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in reversed(list(enumerate(self.tokens)))}

    @property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(index for index in (self.bos, self.eos, *self.stops) if index is not None)

    @property
    def end_ids(self) -> list[int]:
        """EOS and the other stops, as Hugging Face lists them."""
        return [index for index in (self.eos, *self.stops) if index is not None]

    def of_type(self, *types: TokenType) -> dict[str, int]:
        return {self.tokens[index]: index for index, kind in enumerate(self.types) if kind in types}

    def as_matched(self) -> "Vocabulary":
        """With user-defined tokens spelled as in raw text, where all but SentencePiece itself look
        for them.
        """
        spaced = {
            index for token, index in self.of_type(TokenType.USER_DEFINED).items() if SPACE in token
        }
        if self.kind != "sentencepiece" or not spaced:
            return self
        tokens = (
            token.replace(SPACE, " ") if index in spaced else token
            for index, token in enumerate(self.tokens)
        )
        return replace(self, tokens=tuple(tokens))

    def token_bytes(self, index: int) -> bytes:
        """What a token adds to the text."""
        token = self.tokens[index]
        kind = self.types[index]
        if kind == TokenType.BYTE and (byte := BYTE_PIECE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if self.kind in SPACED:
            token = token.replace(SPACE, " ")
        elif kind == TokenType.NORMAL and self.kind in ("bpe", "ranks"):
            return unspell(token)
        return token.encode(errors="surrogateescape")

    def noting(self, *notes: str) -> "Vocabulary":
        return replace(self, notes=(*self.notes, *notes))

    @property
    def templates(self) -> dict[str, str]:
        """All the chat templates."""
        return ({DEFAULT_TEMPLATE: self.chat_template} if self.chat_template else {}) | dict(
            self.named_templates
        )

    def with_templates(self, templates: Mapping[str, str]) -> "Vocabulary":
        others = sorted(item for item in templates.items() if item[0] != DEFAULT_TEMPLATE)
        return replace(
            self, chat_template=templates.get(DEFAULT_TEMPLATE), named_templates=tuple(others)
        )

    def resized(self, size: int) -> "Vocabulary":
        """Cut, or padded with unused tokens."""
        padding = range(len(self), size)
        kept: dict[str, Any] = {
            role: None if (getattr(self, role) or 0) >= size else getattr(self, role)
            for role in ROLES
        }
        kept |= {key: tuple(n for n in getattr(self, key) if n < size) for key in _ID_LISTS}
        return replace(
            self,
            tokens=(*self.tokens[:size], *(f"[PAD{index}]" for index in padding)),
            types=(*self.types[:size], *(TokenType.UNUSED for _ in padding)),
            scores=(*self.scores[:size], *(-1000.0 for _ in padding)) if self.scores else (),
            **kept,
        )

    def scored_by(self, merges: Sequence[str]) -> "Vocabulary":
        """Where a piece's score is gone, the first merge that makes it ranks it."""
        first_merge = {
            merge.replace(" ", "", 1): rank for rank, merge in reversed(list(enumerate(merges)))
        }
        normal = [token for token, kind in zip(self.tokens, self.types) if kind == TokenType.NORMAL]
        order = sorted(normal, key=lambda token: first_merge.get(token, len(merges)))
        scores = {token: -float(rank) for rank, token in enumerate(order)}
        return replace(self, scores=tuple(scores.get(token, 0.0) for token in self.tokens))

    def merge_list(self) -> tuple[str, ...]:
        """Merges that give the same ids as the scores or ranks do: every way to make a token, best
        first.
        """
        if self.kind in ("bpe", "characters") or self.merges:
            return self.merges
        normal = self.of_type(TokenType.NORMAL)
        order = sorted(
            normal.values(), key=lambda index: -self.scores[index] if self.scores else index
        )
        merges = []
        lengths = set(map(len, normal))
        for token in (self.tokens[index] for index in order):
            cuts = (
                cut
                for cut in range(1, len(token))
                if cut in lengths and len(token) - cut in lengths
            )
            pairs = ((token[:cut], token[cut:]) for cut in cuts)
            known = sorted((normal[a], f"{a} {b}") for a, b in pairs if a in normal and b in normal)
            merges += [merge for _, merge in known if merge.count(" ") == 1]
        return tuple(merges)
