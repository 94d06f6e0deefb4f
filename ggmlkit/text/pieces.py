"""WordPiece and Unigram vocabularies as the parts of a tokenizer.json."""

from base64 import b64encode
from typing import Any

from ..checkpoint import TokenType, Vocabulary
from ..checkpoint.vocabulary import SPACE
from .frames import post_processor
from .normalisers import LOWERCASE, NO_ACCENTS, STEPS

INSIDE = "##"  # WordPiece's own mark, on the tokens that go on with a word
LONGEST_WORD = 100  # characters. A longer one is unknown


def as_in_gguf(token: str) -> str:
    return token.removeprefix(INSIDE) if token.startswith(INSIDE) else SPACE + token


def _as_in_wordpiece(token: str, kind: int) -> str:
    if kind != TokenType.NORMAL:
        return token
    return token.removeprefix(SPACE) if token.startswith(SPACE) else INSIDE + token


def _wordpiece(vocabulary: Vocabulary) -> dict[str, Any]:
    tokens = map(_as_in_wordpiece, vocabulary.tokens, vocabulary.types)
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": NO_ACCENTS in vocabulary.normalisers,
            "lowercase": LOWERCASE in vocabulary.normalisers,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": post_processor(vocabulary),
        "decoder": {"type": "WordPiece", "prefix": INSIDE, "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": vocabulary.tokens[vocabulary.unk or 0],
            "continuing_subword_prefix": INSIDE,
            "max_input_chars_per_word": LONGEST_WORD,
            "vocab": {token: index for index, token in enumerate(tokens)},
        },
    }


def _unigram(vocabulary: Vocabulary) -> dict[str, Any]:
    normalisers = [step for name in vocabulary.normalisers for step in STEPS[name]]
    if vocabulary.character_map:
        table = b64encode(vocabulary.character_map).decode()
        normalisers.insert(0, {"type": "Precompiled", "precompiled_charsmap": table})
    scheme = "always" if vocabulary.add_space else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
    splits = [{"type": "WhitespaceSplit"}, spaces] if vocabulary.drops_spaces else [spaces]
    if len(normalisers) > 1:
        normalisers = [{"type": "Sequence", "normalizers": normalisers}]
    return {
        "normalizer": next(iter(normalisers), None),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "post_processor": post_processor(vocabulary),
        "decoder": spaces,
        "model": {
            "type": "Unigram",
            "unk_id": vocabulary.unk,
            "vocab": list(zip(vocabulary.tokens, vocabulary.scores)),
        },
    }


DOCUMENTS = {"wordpiece": _wordpiece, "unigram": _unigram}
