"""Ids for a few short texts, without building a whole tokenizer, which may take seconds."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, count
from operator import itemgetter

from ..checkpoint import TokenType, Vocabulary
from ..checkpoint.vocabulary import SPACE, spell
from .tokenizer import Tokenizer

WORTH_CUTTING = 1 << 12  # tokens
PREFIX = 5  # characters
_FALLBACKS = frozenset({TokenType.BYTE, TokenType.UNKNOWN})


def _standing_in(tokens: Sequence[str], text: str) -> Iterator[int]:
    """The tokens that stand in the text. Most are ruled out by their first few characters."""
    short = {text[at : at + size] for at in range(len(text)) for size in range(1, PREFIX + 1)}
    prefixes = map(itemgetter(slice(PREFIX)), tokens)
    likely = compress(count(), map(short.__contains__, prefixes))
    return (index for index in likely if tokens[index] in text)


def _needed_ids(vocabulary: Vocabulary, text: str) -> list[int]:
    """A merge can only make a token that stands in the text."""
    is_bytes = vocabulary.kind in ("bpe", "ranks")
    spelled = spell(text.encode()) if is_bytes else SPACE + text.replace(" ", SPACE)
    every_byte = spell(bytes(range(256))) if is_bytes else ""
    in_text = _standing_in(vocabulary.tokens, spelled + text + every_byte)
    fallbacks = compress(count(), map(_FALLBACKS.__contains__, vocabulary.types))
    return sorted({*in_text, *fallbacks})


def _only(vocabulary: Vocabulary, ids: list[int]) -> Vocabulary:
    new_ids = {old: new for new, old in enumerate(ids)}
    tokens = tuple(vocabulary.tokens[index] for index in ids)
    kept = set(tokens)
    merges = [merge for merge in vocabulary.merges if merge.replace(" ", "", 1) in kept]
    return replace(
        vocabulary.resized(0),
        tokens=tokens,
        types=tuple(vocabulary.types[index] for index in ids),
        scores=tuple(vocabulary.scores[index] for index in ids) if vocabulary.scores else (),
        merges=tuple(merges),
        unk=None if vocabulary.unk is None else new_ids.get(vocabulary.unk),
        symbols=frozenset(new_ids[index] for index in vocabulary.symbols if index in new_ids),
        originals={},
    )


def encode_excerpts(vocabulary: Vocabulary, texts: Sequence[str]) -> list[list[int]]:
    """What `Tokenizer.encode` gives for each, with BOS if the vocabulary uses one."""
    has_own_rules = vocabulary.extra_rules or vocabulary.minor_rules or vocabulary.normalisers
    is_plain = vocabulary.kind in ("bpe", "ranks", "sentencepiece") and not has_own_rules
    together = " ".join(texts)
    is_normal = unicodedata.is_normalized("NFC", together)
    if len(vocabulary) < WORTH_CUTTING or not is_plain or not is_normal:
        tokenizer = Tokenizer(vocabulary)
        return [tokenizer.encode(text, bos=True) for text in texts]
    ids = _needed_ids(vocabulary, together)
    tokenizer = Tokenizer(_only(vocabulary, ids))
    start = [vocabulary.bos] if vocabulary.add_bos and vocabulary.bos is not None else []
    return [start + [ids[index] for index in tokenizer.encode(text)] for text in texts]
