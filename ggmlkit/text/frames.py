"""The special tokens that stand around a whole text, or a pair of them."""

from collections.abc import Sequence
from typing import Any

from ..checkpoint import Vocabulary
from ..checkpoint.vocabulary import FIRST_TEXT, SECOND_TEXT, Frame

LETTERS = {FIRST_TEXT: "A", SECOND_TEXT: "B"}  # as a tokenizer.json calls them


def _ends(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    before = [vocabulary.bos] if vocabulary.add_bos and vocabulary.bos is not None else []
    after = [vocabulary.eos] if vocabulary.add_eos and vocabulary.eos is not None else []
    return before, after


def of_type(kind: int, ids: Sequence[int]) -> Frame:
    return tuple((index, kind) for index in ids)


def single(vocabulary: Vocabulary) -> Frame:
    before, after = _ends(vocabulary)
    return vocabulary.frame or of_type(0, [*before, FIRST_TEXT, *after])


def pair_with(vocabulary: Vocabulary, between: Sequence[int], second_type: int = 0) -> Frame:
    """As llama.cpp joins two texts, and BERT and RoBERTa do."""
    before, after = _ends(vocabulary)
    first = of_type(0, [*before, FIRST_TEXT, *after])
    return first + of_type(second_type, [*between, SECOND_TEXT, *after])


def pair(vocabulary: Vocabulary) -> Frame:
    before, _ = _ends(vocabulary)
    if vocabulary.kind == "wordpiece":
        before = []
    return vocabulary.pair_frame or pair_with(vocabulary, before, second_type=1)


def post_processor(vocabulary: Vocabulary) -> dict[str, Any] | None:
    frames = {"single": single(vocabulary), "pair": pair(vocabulary)}
    tokens = {n: vocabulary.tokens[n] for frame in frames.values() for n, _ in frame if n >= 0}

    def item(index: int, kind: int) -> dict[str, Any]:
        if index in LETTERS:
            return {"Sequence": {"id": LETTERS[index], "type_id": kind}}
        return {"SpecialToken": {"id": tokens[index], "type_id": kind}}

    templates = {name: [item(*each) for each in frame] for name, frame in frames.items()}
    specials = {token: {"id": token, "ids": [n], "tokens": [token]} for n, token in tokens.items()}
    if not specials:
        return None
    return {"type": "TemplateProcessing", **templates, "special_tokens": specials}
