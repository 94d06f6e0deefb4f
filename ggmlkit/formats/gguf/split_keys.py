"""How a vocabulary with merges cuts its text, as GGUF keys.

llama.cpp knows such rules only by name.
"""

from dataclasses import replace
from typing import Any

from ...checkpoint import Vocabulary
from ...checkpoint.vocabulary import Kind
from ...text.normalisers import LOWERCASE
from ...text.splits import canonical
from ..reading.documents import Document
from ..writing.target import Request
from .pretokenizers import DEFAULT, GEMMA4, RULES, SOPRANO, USUAL, WHITESPACE, Rule

MODEL = "tokenizer.ggml.model"
PRE = "tokenizer.ggml.pre"
MODELS = ("gpt2", GEMMA4, WHITESPACE)  # the last two are also the names of their rules
NFC, LOWER, PREPEND = (
    f"tokenizer.ggml.{key}"
    for key in ("normalizer.nfc", "normalizer.lowercase", "metaspace.prepend_scheme")
)
# Where no name fits.
SPLITS = "ggmlkit.tokenizer.splits"
WHOLE_WORDS = "ggmlkit.tokenizer.whole_words"


def warn_of_unknown_rule(request: Request) -> None:
    name = request.meta.get(PRE, "default")
    if name not in ("default", *RULES):
        request.warn(
            f"ggmlkit does not know the split rule {name}: check that llama.cpp does. "
            f"Usual are {USUAL}."
        )


def rule_name(keys: Document) -> str:
    return GEMMA4 if keys.get(MODEL, "") == GEMMA4 else keys.get(PRE, "default")


def with_rule(vocabulary: Vocabulary, keys: Document) -> Vocabulary:
    name = rule_name(keys)
    vocabulary = replace(vocabulary, kind="bpe", nfc=keys.get(NFC, False))
    if name in RULES:
        vocabulary = _following(replace(vocabulary, rule_name=name), RULES[name])
    elif SPLITS in keys:
        vocabulary = _following(
            vocabulary, Rule(tuple(keys.items(SPLITS, str)), keys.get(WHOLE_WORDS, False))
        )
    elif name == "default":
        vocabulary = _following(vocabulary, DEFAULT).noting(
            f"{PRE} does not say how text is split, so llama.cpp's default rule is assumed. Give "
            "the original tokenizer with --tokenizer, or repair the file with convert --meta "
            f"{PRE}=NAME."
        )
    else:
        return replace(vocabulary, extra_rules=(f"split rule {name}, which ggmlkit does not know",))
    if keys.get(MODEL, "") == WHITESPACE:
        normalisers = (LOWERCASE,) if keys.get(LOWER, name != WHITESPACE) else ()
        vocabulary = replace(
            vocabulary, drops_spaces=True, normalisers=(*normalisers, *vocabulary.normalisers)
        )
    return _with_first_space(vocabulary, keys.get(PREPEND, "never"))


def _following(vocabulary: Vocabulary, rule: Rule) -> Vocabulary:
    vocabulary = replace(
        vocabulary,
        kind=rule.kind,
        splits=rule.splits,
        whole_words=rule.whole_words,
        normalisers=rule.normalisers,
    )
    if rule.kind != "sentencepiece":
        return vocabulary
    return replace(vocabulary, add_space=False, nfc=False).scored_by(vocabulary.merges)


def _with_first_space(vocabulary: Vocabulary, scheme: str) -> Vocabulary:
    """Metaspace's `prepend_scheme`, of whose values llama.cpp runs these two."""
    if scheme == "never":
        return vocabulary
    if scheme == "first" and vocabulary.kind == "sentencepiece" and not vocabulary.normalisers:
        return replace(vocabulary, add_space=True, single_space=True, space_after_special=False)
    return replace(vocabulary, kind="other", extra_rules=(f"{PREPEND} of {scheme:.20}",))


def _kind(vocabulary: Vocabulary) -> Kind:
    """Ranks are written as merges."""
    return "bpe" if vocabulary.kind in ("ranks", "other") else vocabulary.kind


def _name_of(vocabulary: Vocabulary) -> str | None:
    """The name that it came with, if that still fits, or else the first that does."""
    splits = tuple(map(canonical, vocabulary.splits))
    normalisers = set(vocabulary.normalisers)
    # That model has a key for lower case, and no use for a pattern that finds spaces.
    if vocabulary.drops_spaces:
        normalisers.discard(LOWERCASE)
        splits = splits or RULES[WHITESPACE].splits
    own = (_kind(vocabulary), splits, vocabulary.whole_words, normalisers)
    fitting = [
        name
        for name, rule in RULES.items()
        if (rule.kind, rule.splits, rule.whole_words, {*rule.normalisers}) == own
    ]
    return vocabulary.rule_name if vocabulary.rule_name in fitting else next(iter(fitting), None)


def _model_keys(vocabulary: Vocabulary) -> dict[str, Any]:
    keys: dict[str, Any] = {MODEL: "gpt2", NFC: vocabulary.nfc or None}
    if vocabulary.drops_spaces:
        keys |= {MODEL: WHITESPACE, LOWER: LOWERCASE in vocabulary.normalisers}
    if vocabulary.kind == "sentencepiece" and vocabulary.add_space:
        keys[PREPEND] = "first"
    return keys


def _warn_of_rare_texts(vocabulary: Vocabulary, name: str | None, request: Request) -> None:
    request.warn_of_minor_rules(vocabulary)
    if name == SOPRANO and vocabulary.unk is None:
        request.warn(
            "the vocabulary has no unknown token, so llama.cpp fails on a character that has no "
            "token."
        )
    if name != SOPRANO and vocabulary.unk is not None:
        request.warn(
            "llama.cpp will leave out a character that has no token, and not give the unknown "
            "token."
        )


def split_keys(vocabulary: Vocabulary, request: Request, for_llama_cpp: bool) -> dict[str, Any]:
    name = _name_of(vocabulary)
    keys = _model_keys(vocabulary)
    if vocabulary.kind == "characters":
        _warn_of_rare_texts(vocabulary, name, request)
    if name == WHITESPACE and for_llama_cpp and not vocabulary.drops_spaces:
        request.cannot_store(
            "a tokenizer that merges plain spaces, as llama.cpp aborts on two in a row", "Choose hf"
        )
    if name and not vocabulary.extra_rules:
        return keys | ({MODEL: GEMMA4, PRE: None} if name == GEMMA4 else {PRE: name})
    fits_own_keys = _kind(vocabulary) == "bpe" and not (
        vocabulary.extra_rules or vocabulary.normalisers
    )
    if (for_llama_cpp or not fits_own_keys) and PRE not in request.meta:
        what = ", ".join(vocabulary.extra_rules) or f"split rules, which no {PRE} stands for"
        request.cannot_store(
            f"the tokenizer's {what}", f"Name the nearest of {USUAL} with --meta {PRE}=NAME"
        )
    return keys | {
        PRE: name or "default",
        SPLITS: list(vocabulary.splits),
        WHOLE_WORDS: vocabulary.whole_words,
    }
