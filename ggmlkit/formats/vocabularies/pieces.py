"""WordPiece and Unigram in a tokenizer.json, and BERT's vocab.txt."""

import binascii
from base64 import b64decode
from dataclasses import replace

from ...checkpoint import File, TokenType, Vocabulary
from ...checkpoint.vocabulary import SPACE
from ...text.normalisers import LOWERCASE, NO_ACCENTS, SINGLE_SPACES
from ...text.pieces import INSIDE, LONGEST_WORD, as_in_gguf
from ..reading.documents import Document, whole
from ..reading.plain_text import decode_text

LIST_NAME = "vocab.txt"
_MARKS = {"unk": "[UNK]", "bos": "[CLS]", "eos": "[SEP]", "pad": "[PAD]"}
_RUNS_OF_SPACES = {"Regex": " {2,}"}


def _case_changes(lowers: bool, strips: bool | None) -> tuple[str, ...]:
    """Unless it is said, accents go with the capitals."""
    changes = {LOWERCASE: lowers, NO_ACCENTS: lowers if strips is None else strips}
    return tuple(name for name, is_made in changes.items() if is_made)


def _as_wordpiece(vocabulary: Vocabulary, changes: tuple[str, ...]) -> Vocabulary:
    tokens = (
        as_in_gguf(token) if kind == TokenType.NORMAL else token
        for token, kind in zip(vocabulary.tokens, vocabulary.types)
    )
    return replace(
        vocabulary, kind="wordpiece", tokens=tuple(tokens), normalisers=changes, drops_spaces=True
    )


def with_wordpiece(vocabulary: Vocabulary, steps: list[Document], model: Document) -> Vocabulary:
    """With other steps than BERT's, it stays of no known kind."""
    kinds = [step.get("type", "") for step in steps]
    if kinds != ["BertNormalizer", "BertPreTokenizer"]:
        return vocabulary
    normaliser = steps[0]
    unk = vocabulary.ids.get(model.get("unk_token", ""))
    is_usual = (
        normaliser.get("clean_text", True)
        and normaliser.get("handle_chinese_chars", True)
        and model.get("continuing_subword_prefix", INSIDE) == INSIDE
    )
    if not is_usual or unk is None:
        return vocabulary
    changes = _case_changes(
        normaliser.get("lowercase", True), normaliser.maybe("strip_accents", bool)
    )
    has_other_limit = model.get("max_input_chars_per_word", LONGEST_WORD) != LONGEST_WORD
    minor_rules = ("limit on the length of a word",) if has_other_limit else ()
    return replace(_as_wordpiece(vocabulary, changes), unk=unk, minor_rules=minor_rules)


def _with_step(vocabulary: Vocabulary, step: Document) -> Vocabulary:
    """Of a Unigram tokenizer."""
    kind = step.get("type", "")
    if kind == "Precompiled":
        try:
            return replace(
                vocabulary, character_map=b64decode(step.get("precompiled_charsmap", ""))
            )
        except binascii.Error:
            raise step.wrong("precompiled_charsmap", "in base 64") from None
    if kind == "WhitespaceSplit":
        return replace(vocabulary, drops_spaces=True)
    if kind == "Strip" or (kind == "Replace" and step.values.get("pattern") == _RUNS_OF_SPACES):
        return replace(vocabulary, normalisers=(SINGLE_SPACES,))
    if kind == "Metaspace" and step.get("replacement", "") == SPACE:
        scheme = step.get("prepend_scheme", "always")
        return replace(vocabulary, add_space=step.get("add_prefix_space", scheme != "never"))
    return replace(vocabulary, extra_rules=(*vocabulary.extra_rules, f"{kind} step"))


def with_unigram(vocabulary: Vocabulary, steps: list[Document], model: Document) -> Vocabulary:
    pairs = model.get("vocab", list[list[object]]())
    scores = Document({"vocab": [pair[-1] for pair in pairs]}, model.origin).items("vocab", float)
    unk = model.get("unk_id", -1)
    has_spaces = any(step.get("type", "") == "Metaspace" for step in steps)
    if not (has_spaces and 0 <= unk < len(scores)) or model.get("byte_fallback", False):
        return vocabulary
    types = (*vocabulary.types[:unk], TokenType.UNKNOWN, *vocabulary.types[unk + 1 :])
    vocabulary = replace(vocabulary, kind="unigram", scores=tuple(scores), types=types, unk=unk)
    for step in steps:
        vocabulary = _with_step(vocabulary, step)
    if vocabulary.drops_spaces:
        return replace(vocabulary, normalisers=())
    return replace(vocabulary, minor_rules=("rule for the spaces at a text's ends",))


def as_its_class_runs_it(vocabulary: Vocabulary, settings: Document) -> Vocabulary:
    """For these two, transformers takes only the tokens from a tokenizer.json."""
    name = settings.get("tokenizer_class", "BertTokenizer")
    if vocabulary.kind == "unigram" and name.startswith("XLMRobertaTokenizer"):
        return replace(
            vocabulary, drops_spaces=True, normalisers=(), extra_rules=(), minor_rules=()
        )
    if vocabulary.kind != "wordpiece" or "BertTokenizer" not in name:
        return vocabulary
    if not settings.get("tokenize_chinese_chars", True):
        rule = "way of keeping Chinese characters together"
        vocabulary = replace(vocabulary, extra_rules=(*vocabulary.extra_rules, rule))
    if "do_lower_case" not in settings:
        return vocabulary
    lowers = settings.need("do_lower_case", bool)
    changes = _case_changes(lowers, settings.maybe("strip_accents", bool))
    return replace(vocabulary, normalisers=changes)


def sniff_list(file: File) -> bool:
    return file.path.name == LIST_NAME


def read_list(file: File) -> Vocabulary:
    """One token a line. As in transformers, it is lower-cased unless its settings say not."""
    text = decode_text(whole(file), file.path).replace("\r\n", "\n")
    tokens = tuple(text.removesuffix("\n").split("\n"))
    if not set(_MARKS.values()) <= set(tokens):
        raise file.damaged(f"it lacks one of {', '.join(_MARKS.values())}")
    marks = {*_MARKS.values(), "[MASK]"}
    types = tuple(TokenType.CONTROL if token in marks else TokenType.NORMAL for token in tokens)
    listed = Vocabulary("other", tokens, types, add_eos=True, origin=str(file.path))
    unk, bos, eos, pad = map(tokens.index, _MARKS.values())
    listed = replace(listed, unk=unk, bos=bos, eos=eos, pad=pad)
    return _as_wordpiece(listed, _case_changes(True, None))
