"""WordPiece and Unigram vocabularies as GGUF keys, and how any vocabulary frames a pair."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...checkpoint import TokenType, Vocabulary
from ...checkpoint.vocabulary import FIRST_TEXT, SECOND_TEXT, SPACE, Frame
from ...text import frames
from ...text.normalisers import LOWERCASE, NO_ACCENTS, SINGLE_SPACES
from ..reading.documents import Document
from ..writing.target import Request
from .split_keys import LOWER, MODEL, PRE

KEY = "tokenizer.ggml."
MODELS = {"wordpiece": "bert", "unigram": "t5"}
SEPARATOR = f"{KEY}seperator_token_id"  # so it is spelt
ADD_SEPARATOR = f"{KEY}add_sep_token"
ACCENTS = f"{KEY}normalizer.strip_accents"
CHARACTER_MAP = f"{KEY}precompiled_charsmap"
DROPS_SPACES = f"{KEY}remove_extra_whitespaces"
ADD_SPACE = f"{KEY}add_space_prefix"
TYPE_COUNT = f"{KEY}token_type_count"  # which is the model's, in spite of its name
# Keys of our own. Each holds an id, then its type, and so on.
FRAME = "ggmlkit.tokenizer.frame"
PAIR_FRAME = "ggmlkit.tokenizer.pair_frame"
_BERTS_IDS = {"bos": 101, "eos": 102, "unk": 100, "pad": 0}  # which llama.cpp assumes


def _wordpiece(vocabulary: Vocabulary, keys: Document) -> Vocabulary:
    """llama.cpp always frames a text, and ends it with the separator."""
    stated = {role: getattr(vocabulary, role) for role in _BERTS_IDS}
    stated["eos"] = keys.maybe(SEPARATOR, int)
    roles: dict[str, Any] = {
        role: _BERTS_IDS[role] if index is None else index for role, index in stated.items()
    }
    if not all(0 <= index < len(vocabulary) for index in roles.values()):
        return vocabulary
    types = [
        TokenType.CONTROL if index in roles.values() else kind
        for index, kind in enumerate(vocabulary.types)
    ]
    tokens = (
        token if kind == TokenType.NORMAL else token.removeprefix(SPACE)
        for token, kind in zip(vocabulary.tokens, types)
    )
    lowers = keys.get(LOWER, True)
    changes = {LOWERCASE: lowers, NO_ACCENTS: keys.get(ACCENTS, lowers)}
    return replace(
        vocabulary,
        kind="wordpiece",
        tokens=tuple(tokens),
        types=tuple(types),
        **roles,
        add_bos=True,
        add_eos=True,
        drops_spaces=True,
        normalisers=tuple(name for name, is_made in changes.items() if is_made),
    )


def _unigram(vocabulary: Vocabulary, keys: Document) -> Vocabulary:
    scores = keys.items(f"{KEY}scores", float)
    if not scores or vocabulary.unk is None:
        return vocabulary
    return replace(
        vocabulary,
        kind="unigram",
        scores=tuple(scores),
        character_map=bytes(number & 255 for number in keys.items(CHARACTER_MAP, int)),
        add_space=keys.get(ADD_SPACE, False),
        drops_spaces=keys.get(DROPS_SPACES, False),
    )


READERS = {"bert": _wordpiece, "t5": _unigram}


def piece_keys(vocabulary: Vocabulary, request: Request) -> dict[str, Any]:
    request.refuse_extra_rules(vocabulary)
    changes = vocabulary.normalisers
    if vocabulary.kind == "wordpiece":
        if not (vocabulary.add_bos and vocabulary.add_eos):
            request.cannot_store(
                "a WordPiece tokenizer that adds no [CLS] or no [SEP]", "Choose hf"
            )
        return {
            MODEL: MODELS[vocabulary.kind],
            PRE: "bert-bge",
            LOWER: LOWERCASE in changes,
            ACCENTS: NO_ACCENTS in changes,
            SEPARATOR: vocabulary.eos,
        }
    if LOWERCASE in changes:
        request.cannot_store(f"a Unigram tokenizer's {LOWERCASE}", "Choose hf")
    table = np.frombuffer(vocabulary.character_map, np.uint8)
    return {
        MODEL: MODELS[vocabulary.kind],
        PRE: "default",
        f"{KEY}scores": np.array(vocabulary.scores, np.float32),
        CHARACTER_MAP: table if table.size else None,
        ADD_SPACE: vocabulary.add_space,
        DROPS_SPACES: vocabulary.drops_spaces or SINGLE_SPACES in changes,
    }


def _frame(vocabulary: Vocabulary, keys: Document, key: str) -> Frame:
    numbers = keys.items(key, int)
    if not all(SECOND_TEXT <= number < len(vocabulary) for number in numbers):
        raise keys.wrong(key, "ids of its tokens, each with its type")
    return tuple(zip(numbers[::2], numbers[1::2]))


def with_frames(vocabulary: Vocabulary, keys: Document) -> Vocabulary:
    pair = _frame(vocabulary, keys, PAIR_FRAME)
    separator = keys.get(SEPARATOR, -1)
    if not pair and vocabulary.kind != "wordpiece" and 0 <= separator < len(vocabulary):
        is_added = keys.get(ADD_SEPARATOR, keys.get(PRE, "") == "roberta-bpe")
        pair = frames.pair_with(vocabulary, [separator] if is_added else [])
    return replace(vocabulary, frame=_frame(vocabulary, keys, FRAME), pair_frame=pair)


def between_texts(vocabulary: Vocabulary) -> list[int]:
    """The separator that llama.cpp should add between those of a pair, if any."""
    ids = [index for index, _ in frames.pair(vocabulary)]
    inner = ids[ids.index(FIRST_TEXT) + 1 : ids.index(SECOND_TEXT)]
    return inner[vocabulary.add_eos :][:1]


def frame_keys(vocabulary: Vocabulary, *, of_pairs: bool) -> dict[str, Any]:
    own = {FRAME: vocabulary.frame, PAIR_FRAME: frames.pair(vocabulary)}
    keys: dict[str, Any] = {
        key: np.array(frame, np.int32).ravel() for key, frame in own.items() if frame
    }
    if not of_pairs:
        return keys
    between = between_texts(vocabulary)
    return keys | {ADD_SEPARATOR: bool(between)} | ({SEPARATOR: between[0]} if between else {})
