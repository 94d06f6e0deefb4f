"""A vocabulary as a tokenizer.json, to be run or to be written."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..checkpoint import TokenType, Vocabulary
from ..checkpoint.vocabulary import SPACE
from ..errors import DamagedError, UnsupportedError
from . import pieces
from .frames import post_processor
from .normalisers import STEPS
from .splits import GPT2

ORIGINAL = "tokenizer.json"


def added_token(vocabulary: Vocabulary, index: int) -> dict[str, Any]:
    flags = {
        "single_word": False,
        "lstrip": index in vocabulary.lstrip,
        "rstrip": index in vocabulary.rstrip,
        "normalized": False,
    }
    return {
        "content": vocabulary.tokens[index],
        **flags,
        "special": vocabulary.types[index] != TokenType.USER_DEFINED,
    }


def _sequence(key: str, *steps: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Sequence", key: list(steps)}


def _normalisers(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    steps = [step for name in vocabulary.normalisers for step in STEPS[name]]
    return [{"type": "NFC"}, *steps] if vocabulary.nfc else steps


def _splits(vocabulary: Vocabulary, patterns: Sequence[str]) -> list[dict[str, Any]]:
    splits = [
        {"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False}
        for p in patterns
    ]
    return [{"type": "WhitespaceSplit"}, *splits] if vocabulary.drops_spaces else splits


def _stages(
    normalisers: list[dict[str, Any]], pre_tokenizers: list[dict[str, Any]], decoder: dict[str, Any]
) -> dict[str, Any]:
    stages = {"normalizer": _sequence("normalizers", *normalisers)} if normalisers else {}
    if pre_tokenizers:
        stages |= {"pre_tokenizer": _sequence("pretokenizers", *pre_tokenizers)}
    else:
        stages |= {}
    return stages | {"decoder": decoder}


def _sentencepiece_stages(vocabulary: Vocabulary) -> dict[str, Any]:
    prefix: list[dict[str, Any]] = []
    strip: list[dict[str, Any]] = []
    if vocabulary.add_space:
        prefix.append({"type": "Prepend", "prepend": SPACE})
        strip.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    hide = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    show = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    decoder = _sequence("decoders", show, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip)
    if vocabulary.add_space and (vocabulary.single_space or not vocabulary.space_after_special):
        scheme = "always" if vocabulary.space_after_special else "first"
        metaspace = {
            "type": "Metaspace",
            "replacement": SPACE,
            "prepend_scheme": scheme,
            "split": False,
        }
        return {"pre_tokenizer": metaspace, "decoder": decoder}
    return _stages(
        [*prefix, hide, *_normalisers(vocabulary)], _splits(vocabulary, vocabulary.splits), decoder
    )


def _byte_level_stages(vocabulary: Vocabulary) -> dict[str, Any]:
    built_in = vocabulary.splits[-1:] == (GPT2,)
    patterns = vocabulary.splits[:-1] if built_in else vocabulary.splits
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": built_in,
    }
    return _stages(
        _normalisers(vocabulary), [*_splits(vocabulary, patterns), byte_level], byte_level
    )


def _character_stages(vocabulary: Vocabulary) -> dict[str, Any]:
    decoder = _sequence("decoders", {"type": "ByteFallback"}, {"type": "Fuse"})
    return _stages(_normalisers(vocabulary), _splits(vocabulary, vocabulary.splits), decoder)


_STAGES = {"sentencepiece": _sentencepiece_stages, "characters": _character_stages}


def _with_merges(vocabulary: Vocabulary) -> dict[str, Any]:
    scored = vocabulary.kind == "sentencepiece"
    is_bytes = vocabulary.kind not in _STAGES
    unk = vocabulary.unk
    return {
        **_STAGES.get(vocabulary.kind, _byte_level_stages)(vocabulary),
        "post_processor": post_processor(vocabulary),
        "model": {
            "type": "BPE",
            "unk_token": None if is_bytes or unk is None else vocabulary.tokens[unk],
            "fuse_unk": scored,
            "byte_fallback": scored or (not is_bytes and TokenType.BYTE in vocabulary.types),
            "ignore_merges": vocabulary.whole_words,
            "vocab": dict(sorted(vocabulary.ids.items(), key=lambda item: item[1])),
            "merges": [merge.split(" ", 1) for merge in vocabulary.merge_list()],
        },
    }


def serialise(vocabulary: Vocabulary) -> bytes:
    if ORIGINAL in vocabulary.originals:
        return vocabulary.originals[ORIGINAL]
    if vocabulary.kind == "other" or (
        vocabulary.kind == "bpe" and vocabulary.extra_rules and not vocabulary.splits
    ):
        what = vocabulary.extra_rules[0] if vocabulary.extra_rules else "kind"
        raise UnsupportedError(
            f"text cannot be encoded with this tokenizer's {what}. "
            "Give the original with --tokenizer."
        )
    vocabulary = vocabulary.as_matched()
    added = vocabulary.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    document = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, **added_token(vocabulary, index)} for index in added.values()
        ],
        **pieces.DOCUMENTS.get(vocabulary.kind, _with_merges)(vocabulary),
    }
    return json.dumps(document, ensure_ascii=False).encode(errors="replace")


def _loaded(vocabulary: Vocabulary) -> Any:
    import tokenizers

    text = serialise(vocabulary).decode()
    if not vocabulary.add_space:
        text = re.sub(r'("prepend_scheme":\s*)"first"', r'\1"never"', text)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except BaseException as error:  # the library's panics do not derive from Exception
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise DamagedError(
            f"the tokenizer does not load: {error}. Give another with --tokenizer."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encoder(vocabulary: Vocabulary) -> Callable[[str], list[int]]:
    tokenizer = _loaded(vocabulary)
    tokenizer.encode_special_tokens = True  # which means: as ordinary text
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def bulk_encoder(vocabulary: Vocabulary) -> Callable[[list[str]], list[list[int]]]:
    encode = partial(_loaded(vocabulary).encode_batch_fast, add_special_tokens=False)
    return lambda texts: [each.ids for each in encode(texts)]
