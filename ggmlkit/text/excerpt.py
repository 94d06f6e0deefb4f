"""Ids for one short text, without building a whole tokenizer, which may take seconds."""

import unicodedata
from dataclasses import replace
from itertools import compress, count

from ..checkpoint import TokenType, Vocabulary
from ..checkpoint.vocabulary import SPACE, spell
from .tokenizer import Tokenizer

WORTH_CUTTING = 1 << 12  # tokens
LONGEST_TOKEN = 64  # in characters, or bytes, of those that can stand in a plain text
_FALLBACKS = frozenset({TokenType.BYTE, TokenType.UNKNOWN})


def _parts(text: str) -> set[str]:
    return {
        text[start : start + size] for start in range(len(text)) for size in range(1, LONGEST_TOKEN)
    }


def _needed_ids(vocabulary: Vocabulary, text: str) -> list[int]:
    """A merge can only make a token that stands in the text."""
    is_bytes = vocabulary.kind in ("bpe", "ranks")
    spelled = spell(text.encode()) if is_bytes else SPACE + text.replace(" ", SPACE)
    wanted = _parts(spelled) | _parts(text) | set(spell(bytes(range(256))) if is_bytes else "")
    in_text = compress(count(), map(wanted.__contains__, vocabulary.tokens))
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


def encode_excerpt(vocabulary: Vocabulary, text: str) -> list[int]:
    """What `Tokenizer.encode` gives, with BOS if the vocabulary uses one."""
    has_own_rules = vocabulary.extra_rules or vocabulary.minor_rules or vocabulary.normalisers
    is_plain = vocabulary.kind in ("bpe", "ranks", "sentencepiece") and not has_own_rules
    if (
        len(vocabulary) < WORTH_CUTTING
        or not is_plain
        or not unicodedata.is_normalized("NFC", text)
    ):
        return Tokenizer(vocabulary).encode(text, bos=True)
    ids = _needed_ids(vocabulary, text)
    found = [ids[index] for index in Tokenizer(_only(vocabulary, ids)).encode(text)]
    if vocabulary.add_bos and vocabulary.bos is not None:
        return [vocabulary.bos, *found]
    return found
