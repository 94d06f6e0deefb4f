"""What the steps of a tokenizer.json do before its merges, in a vocabulary's own fields."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...checkpoint import TokenType, Vocabulary
from ...checkpoint.vocabulary import BYTE_PIECE, SPACE
from ...text.normalisers import STEPS
from ...text.splits import DIGIT, GPT2, MATCH_EVERYTHING, canonical
from ..reading.documents import Document

# With this, Metaspace adds a space to text that starts with one, as SentencePiece does.
_SECOND_SPACE = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE}


def steps_of(stage: Document) -> Iterator[Document]:
    """A stage's steps, with sequences opened."""
    if stage.get("type", "") == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for step in stage.sections(key):
                yield from steps_of(step)
    elif stage.values:
        yield stage


def with_steps(vocabulary: Vocabulary, steps: list[Document], model: Document) -> Vocabulary:
    if any(step.get("type", "") == "ByteLevel" for step in steps):
        return _byte_level(vocabulary, steps)
    if any(SPACE in repr(step.values) for step in steps):
        return _sentencepiece(vocabulary, steps, model)
    return _characters(vocabulary, steps, model)


def is_prefixed(steps: list[Document]) -> bool:
    return any(step.get("type", "") == "Prepend" or step.values == _SECOND_SPACE for step in steps)


def _pattern(step: Document) -> str | None:
    """By which a step cuts text without losing any."""
    kind = step.get("type", "")
    pattern = step.section("pattern").maybe("Regex", str)
    if kind == "Digits":
        return DIGIT if step.get("individual_digits", False) else DIGIT + "+"
    if kind != "Split" or not pattern:
        return None
    cuts_out_matches = (step.get("behavior", ""), step.get("invert", False)) == ("Isolated", False)
    keeps_matches = (step.get("behavior", ""), step.get("invert", False)) == ("Removed", True)
    if cuts_out_matches or (keeps_matches and canonical(pattern) in MATCH_EVERYTHING):
        return pattern
    return None


def _byte_level(vocabulary: Vocabulary, steps: list[Document]) -> Vocabulary:
    splits = []
    extra_rules = []
    for step in steps:
        kind = step.get("type", "")
        if kind == "ByteLevel":
            splits += [GPT2] if step.get("use_regex", True) else []
            extra_rules += ["space before each text"] if step.get("add_prefix_space", False) else []
        elif pattern := _pattern(step):
            splits.append(pattern)
        elif kind != "NFC":
            extra_rules.append(f"{kind} step")
    nfc = any(step.get("type", "") == "NFC" for step in steps)
    return replace(
        vocabulary, kind="bpe", splits=tuple(splits), nfc=nfc, extra_rules=tuple(extra_rules)
    )


def _only_drops_spaces(step: Document, vocabulary: Vocabulary) -> bool:
    """Whitespace also parts words from signs, which matters only if a merge would join them."""
    if step.get("type", "") != "Whitespace":
        return step.get("type", "") == "WhitespaceSplit"
    from tokenizers.pre_tokenizers import Whitespace

    words_of = Whitespace().pre_tokenize_str
    joins_them = any(len(words_of(merge.replace(" ", ""))) > 1 for merge in vocabulary.merges)
    return not (joins_them or vocabulary.whole_words)


def _characters(vocabulary: Vocabulary, steps: list[Document], model: Document) -> Vocabulary:
    """BPE on plain text. With a step that no field stands for, it stays of no known kind."""
    normalisers = []
    splits = []
    drops_spaces = False
    for step in steps:
        names = [name for name, known in STEPS.items() if known == [step.values]]
        if names:
            normalisers += names
        elif pattern := _pattern(step):
            splits.append(pattern)
        elif not splits and _only_drops_spaces(step, vocabulary):
            drops_spaces = True
        else:
            return vocabulary
    if (
        not (splits or drops_spaces)
        or model.get("fuse_unk", False)
        or model.get("byte_fallback", False)
    ):
        return vocabulary
    unk = vocabulary.ids.get(model.maybe("unk_token", str) or "")
    return replace(
        vocabulary,
        kind="characters",
        splits=tuple(splits),
        normalisers=tuple(normalisers),
        drops_spaces=drops_spaces,
        unk=unk,
    )


def _spells_spaces(step: Document) -> bool:
    """Whether a step only imitates SentencePiece."""
    usual: dict[str, dict[str, Any]] = {
        "Prepend": {"prepend": SPACE},
        "Replace": {"pattern": {"String": " "}, "content": SPACE},
        "Metaspace": {"replacement": SPACE},
    }
    kind = step.get("type", "")
    return step.values == _SECOND_SPACE or (
        kind in usual and all(step.values.get(key) == value for key, value in usual[kind].items())
    )


def _sentencepiece(vocabulary: Vocabulary, steps: list[Document], model: Document) -> Vocabulary:
    """A converted SentencePiece model."""
    unk = vocabulary.ids.get(model.get("unk_token", "<unk>"))
    ids = vocabulary.ids
    types = list(vocabulary.types)
    for index, token in enumerate(vocabulary.tokens):
        if index == unk:
            types[index] = TokenType.UNKNOWN
        elif BYTE_PIECE.fullmatch(token):
            types[index] = TokenType.BYTE
    kinds = {step.get("type", ""): step for step in steps}
    if (
        "Replace" in kinds
        and "Split" in kinds
        and kinds["Split"].section("pattern").maybe("String", str) == " "
    ):
        del kinds["Split"]  # by then no space is left to split at
    scheme = "always" if "Prepend" in kinds else "never"
    metaspace = kinds.get("Metaspace")
    if metaspace:
        scheme = metaspace.get(
            "prepend_scheme", "always" if metaspace.get("add_prefix_space", True) else "never"
        )
    return replace(
        vocabulary,
        kind="sentencepiece",
        types=tuple(types),
        merges=(),
        whole_words=False,
        unk=unk,
        bos=ids.get("<s>"),
        eos=ids.get("</s>"),
        add_space=scheme != "never",
        space_after_special=scheme != "first",
        single_space=metaspace is not None
        and scheme != "never"
        and not any(step.values == _SECOND_SPACE for step in steps),
        extra_rules=tuple(
            f"{step.get('type', '')} step"
            for step in steps
            if step.get("type", "") in kinds and not _spells_spaces(step)
        ),
        minor_rules=("split into words (Metaspace)",)
        if metaspace and metaspace.get("split", True)
        else (),
    ).scored_by(vocabulary.merges)
