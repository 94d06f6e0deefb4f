"""Any vocabulary with merges as a tokenizer.json, for the tokenizers library to run or for a file."""

import json
import re
from collections.abc import Callable
from typing import Any

from ..errors import DamagedError, UnsupportedError
from ..registry import TokenType, Vocabulary
from ..registry.vocabulary import SPACE
from .splits import GPT2

ORIGINAL = "tokenizer.json"


def added_token(vocabulary: Vocabulary, index: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": vocabulary.tokens[index], **flags, "special": vocabulary.types[index] != TokenType.USER_DEFINED}


def _sequence(key: str, *steps: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", key: list(steps)}


def _sentencepiece_stages(vocabulary: Vocabulary) -> dict[str, Any]:
    prefix = [{"type": "Prepend", "prepend": SPACE}] * vocabulary.add_space
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * vocabulary.add_space
    hide, show = ({"type": "Replace", "pattern": {"String": a}, "content": b} for a, b in ((" ", SPACE), (SPACE, " ")))
    decoder = _sequence("decoders", show, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip)
    if vocabulary.add_space and not vocabulary.space_after_special:
        only_first = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
        return {"pre_tokenizer": only_first, "decoder": decoder}
    return {"normalizer": _sequence("normalizers", *prefix, hide), "decoder": decoder}


def _byte_level_stages(vocabulary: Vocabulary) -> dict[str, Any]:
    built_in = vocabulary.splits[-1:] == (GPT2,)
    patterns = vocabulary.splits[:-1] if built_in else vocabulary.splits
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": built_in}
    normaliser = {"normalizer": {"type": "NFC"}} if vocabulary.nfc else {}
    return {**normaliser, "pre_tokenizer": _sequence("pretokenizers", *splits, byte_level), "decoder": byte_level}


def _bos_first(token: str, index: int) -> dict[str, Any]:
    first, second = (
        [{"SpecialToken": {"id": token, "type_id": n}}, {"Sequence": {"id": "AB"[n], "type_id": n}}] for n in (0, 1)
    )
    specials = {token: {"id": token, "ids": [index], "tokens": [token]}}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": specials}


def serialise(vocabulary: Vocabulary) -> bytes:
    if ORIGINAL in vocabulary.originals:
        return vocabulary.originals[ORIGINAL]
    if vocabulary.kind == "other" or (vocabulary.kind == "bpe" and vocabulary.quirks and not vocabulary.splits):
        what = vocabulary.quirks[0] if vocabulary.quirks else "kind"
        raise UnsupportedError(
            f"text cannot be encoded with this tokenizer's {what}. Give the original with --tokenizer."
        )
    vocabulary = vocabulary.as_matched()
    scored, bos, unk = vocabulary.kind == "sentencepiece", vocabulary.bos, vocabulary.unk
    added = vocabulary.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    document = {
        "version": "1.0",
        "added_tokens": [{"id": index, **added_token(vocabulary, index)} for index in added.values()],
        **(_sentencepiece_stages if scored else _byte_level_stages)(vocabulary),
        "post_processor": _bos_first(vocabulary.tokens[bos], bos) if vocabulary.add_bos and bos is not None else None,
        "model": {
            "type": "BPE",
            "unk_token": vocabulary.tokens[unk] if scored and unk is not None else None,
            "fuse_unk": scored,
            "byte_fallback": scored,
            "ignore_merges": vocabulary.whole_words,
            "vocab": dict(sorted(vocabulary.ids.items(), key=lambda item: item[1])),
            "merges": [merge.split(" ", 1) for merge in vocabulary.merge_list()],
        },
    }
    return json.dumps(document, ensure_ascii=False).encode(errors="replace")


def encoder(vocabulary: Vocabulary) -> Callable[[str], list[int]]:
    import tokenizers

    text = serialise(vocabulary).decode()
    if not vocabulary.add_space:
        text = re.sub(r'("prepend_scheme":\s*)"first"', r'\1"never"', text)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except BaseException as error:  # the library's panics do not derive from Exception
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise DamagedError(f"the tokenizer does not load: {error}. Give another with --tokenizer.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # which means: as ordinary text
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)
