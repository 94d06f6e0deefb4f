"""The special tokens that a tokenizer.json puts around its texts."""

from dataclasses import replace

from ...checkpoint import Vocabulary
from ...checkpoint.vocabulary import FIRST_TEXT, SECOND_TEXT, Frame
from ...text import frames
from ..reading.documents import Document


def _frame(vocabulary: Vocabulary, items: list[Document]) -> Frame:
    """Without the tokens that the vocabulary lacks."""
    frame = []
    for item in items:
        text = item.section("Sequence")
        token = item.section("SpecialToken")
        if text.values:
            index = FIRST_TEXT if text.get("id", "A") == "A" else SECOND_TEXT
            frame.append((index, text.get("type_id", 0)))
        elif token.get("id", "") in vocabulary.ids:
            frame.append((vocabulary.ids[token.need("id", str)], token.get("type_id", 0)))
    return tuple(frame)


def _with_ends(vocabulary: Vocabulary, first: int, last: int) -> Vocabulary:
    """Of the frame of one text."""
    return replace(
        vocabulary,
        bos=first if first >= 0 else vocabulary.bos,
        eos=last if last >= 0 else vocabulary.eos,
        add_bos=first >= 0,
        add_eos=last >= 0,
    )


def _mark(vocabulary: Vocabulary, step: Document, role: str) -> int:
    """It is given as a token and its id."""
    mark = step.get(role, list[object]())
    if not (mark and isinstance(mark[0], str) and mark[0] in vocabulary.ids):
        raise step.wrong(role, "one of the tokens, and its id")
    return vocabulary.ids[mark[0]]


def with_frames(vocabulary: Vocabulary, step: Document) -> Vocabulary:
    kind = step.get("type", "")
    if kind in ("BertProcessing", "RobertaProcessing"):
        separator = _mark(vocabulary, step, "sep")
        vocabulary = _with_ends(vocabulary, _mark(vocabulary, step, "cls"), separator)
        if kind == "BertProcessing":
            return replace(vocabulary, pair_frame=frames.pair_with(vocabulary, [], second_type=1))
        return replace(vocabulary, pair_frame=frames.pair_with(vocabulary, [separator]))
    single = _frame(vocabulary, step.sections("single"))
    if not single:
        return vocabulary
    vocabulary = _with_ends(vocabulary, single[0][0], single[-1][0])
    return replace(
        vocabulary,
        frame=() if single == frames.single(vocabulary) else single,
        pair_frame=_frame(vocabulary, step.sections("pair")),
    )
