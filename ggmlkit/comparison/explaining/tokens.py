"""The tokens stage: do the two tokenizers give the same ids, and if not, which key is why?"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...checkpoint import TokenType, Vocabulary
from ...errors import Error, listing
from ...formats.gguf.read import describe
from ...formats.gguf.vocabulary_keys import vocabulary_keys
from ...formats.writing.target import Request
from ...inference.decoding import common_prefix_length
from ...text.endings import spelled_as_ends
from ...text.tokenizer import Tokenizer
from .findings import Fault
from .probes import HARD_TEXTS

KEY = "tokenizer.ggml."
WORDS_TRIED = 2000  # of the vocabulary's own, which show missing merges and wrong scores
MOST_MARKS = 1000
SHOWN_TOKENS = 4
_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED)
# llama.cpp's converter makes control tokens of these, whatever the tokenizer says.
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<(unused\d*|pad|mask|2mass)>|\[@BOS@\]")
# Each key, the fields that it sets, and what it is.
_RULES = {
    "pre": (("splits", "whole_words", "nfc", "normalisers", "drops_spaces"), "pre-tokenizer"),
    "add_space_prefix": (("add_space",), "rule for a space before the text"),
    "token_type": (("types",), "set of special and added tokens"),
    "merges": (("merges",), "list of merges"),
    "scores": (("scores",), "list of scores"),
}


def _fault(key: str, cause: str) -> Fault:
    return Fault("tokens", KEY + key, cause, ("tokens",))


def _spelt(vocabulary: Vocabulary, index: int | None) -> str:
    return "nothing" if index is None else vocabulary.tokens[index]


def other_token(ours: Vocabulary, theirs: Vocabulary) -> Fault | None:
    """The first id that means something else. Unused ones only fill the embedding's rows."""
    our_tokens = ours.as_matched().tokens
    their_tokens = theirs.as_matched().tokens
    used = [index for index, kind in enumerate(theirs.types) if kind != TokenType.UNUSED]
    lacking = [their_tokens[index] for index in used if index >= len(ours)]
    if lacking:
        return Fault("tokens", f"{KEY}tokens", f"it lacks the tokens {listing(lacking)}")
    differing = [
        index
        for index in used
        if our_tokens[index] != their_tokens[index]
        and ours.token_bytes(index) != theirs.token_bytes(index)
        and theirs.ids[theirs.tokens[index]] == index
    ]
    if not differing:
        return None
    first = differing[0]
    cause = (
        f"{len(differing):,} ids mean other tokens: {first} is {our_tokens[first]!r}, "
        f"and in the reference {their_tokens[first]!r}"
    )
    return _fault("tokens", cause)


def bos_faults(ours: Vocabulary, theirs: Vocabulary, prompts: Sequence[str]) -> Iterator[Fault]:
    our_bos = _spelt(ours, ours.bos)
    their_bos = _spelt(theirs, theirs.bos)
    is_used = theirs.add_bos or "bos_token" in (ours.chat_template or "")
    if ours.add_bos and not theirs.add_bos:
        cause = f"it puts {our_bos} before every text, and the reference does not"
        if any(prompt.startswith(our_bos) for prompt in prompts):
            cause += ". The chat template begins with it too, so a prompt can get a doubled BOS"
        yield _fault("add_bos_token", cause)
    elif theirs.add_bos and not ours.add_bos:
        yield _fault(
            "add_bos_token", f"it puts no BOS before a text, where the reference puts {their_bos}"
        )
    elif is_used and theirs.bos is not None and ours.bos != theirs.bos:
        yield _fault("bos_token_id", f"its BOS is {our_bos}, and the reference's is {their_bos}")
    elif ours.add_eos and not theirs.add_eos:
        yield _fault("add_eos_token", "it puts EOS after every prompt, and the reference does not")


def _as_in_gguf(vocabulary: Vocabulary) -> Iterator[Vocabulary]:
    """The best that a GGUF can do: as ggmlkit reads it, and as llama.cpp does."""
    request = Request(Path(), "gguf", warn=lambda warning: None, lossy=True)
    with suppress(Error):
        keys = vocabulary_keys(vocabulary, request, for_llama_cpp=True)
        known = {key: value for key, value in keys.items() if not key.startswith("ggmlkit.")}
        for each in (keys, known):
            yield describe(
                {"general.architecture": "llama", **each}, {}, (request.path,)
            ).require_vocabulary()


def _texts(vocabulary: Vocabulary, prompts: Sequence[str]) -> list[str]:
    marks = list(vocabulary.as_matched().of_type(*_WHOLE))[:MOST_MARKS]
    normal = list(vocabulary.of_type(TokenType.NORMAL).values())
    spread = normal[:: max(1, len(normal) // WORDS_TRIED)]
    words = [vocabulary.token_bytes(index).decode(errors="ignore") for index in spread]
    return [*prompts, *HARD_TEXTS, *(f"a{mark}b" for mark in marks), *words]


def _ids(vocabulary: Vocabulary, texts: Sequence[str]) -> list[list[int]]:
    tokenizer = Tokenizer(vocabulary)
    return [tokenizer.encode(text, special=True) for text in texts]


def id_parting(ours: list[int], theirs: list[int], vocabulary: Vocabulary, other: str) -> str:
    place = common_prefix_length(ours, theirs)
    tokenizer = Tokenizer(vocabulary)
    our_tokens, their_tokens = (
        " ".join(repr(tokenizer.spelling(n)) for n in ids[place : place + SHOWN_TOKENS])
        or "nothing"
        for ids in (ours, theirs)
    )
    return f"it gives {our_tokens} where {other} gives {their_tokens}"


def _guilty_key(
    ours: Vocabulary, best: Vocabulary, text: str, wanted: list[int]
) -> tuple[str, str]:
    """The key whose right value alone mends that text."""
    for key, (names, meaning) in _RULES.items():
        values = {name: getattr(best.resized(len(ours)), name) for name in names}
        with suppress(Error):
            if _ids(replace(ours, originals={}, **values), [text]) == [wanted]:
                return key, meaning
    return "model", "kind of tokenizer"


def _is_in(token: str, prompts: Sequence[str]) -> bool:
    return bool(token.strip()) and any(token in prompt for prompt in prompts)


def _plain_marks(ours: Vocabulary, theirs: Vocabulary, lost: set[int]) -> list[str]:
    whole = theirs.of_type(*_WHOLE)
    return [token for token, n in whole.items() if n in lost and ours.types[n] not in _WHOLE]


def _hidden_or_shown(ours: Vocabulary, theirs: Vocabulary, prompts: Sequence[str]) -> Fault | None:
    """Such a token has the right id. But a runtime prints all tokens except control tokens."""

    def retyped(old: TokenType, new: TokenType) -> list[str]:
        tokens = theirs.of_type(old).items()
        return [token for token, n in tokens if ours.types[n] == new and _is_in(token, prompts)]

    ends = {ours.tokens[index] for index in spelled_as_ends(ours)}
    hidden = retyped(TokenType.USER_DEFINED, TokenType.CONTROL)
    hidden = [token for token in hidden if not _LOOKS_SPECIAL.fullmatch(token)]
    shown = [
        token for token in retyped(TokenType.CONTROL, TokenType.USER_DEFINED) if token not in ends
    ]
    if hidden:
        return _fault("token_type", f"{listing(hidden)} are control tokens, so replies lose them")
    if shown:
        return _fault("token_type", f"{listing(shown)} are no control tokens, so replies show them")
    return None


def split_fault(
    ours: Vocabulary, theirs: Vocabulary, prompts: Sequence[str], notes: list[str]
) -> Fault | None:
    """Of two vocabularies whose ids mean the same tokens."""
    in_prompts = {n for token, n in theirs.of_type(*_WHOLE).items() if _is_in(token, prompts)}
    marks = _plain_marks(ours, theirs, in_prompts - spelled_as_ends(ours))
    if marks and ours.as_llama_cpp:
        return _fault("token_type", f"it takes the turn marks {listing(marks)} for plain text")
    texts = _texts(theirs, prompts)
    results = zip(texts, _ids(ours, texts), _ids(theirs, texts))
    wrong = {text: (given, wanted) for text, given, wanted in results if given != wanted}
    best = [*_as_in_gguf(theirs)] if wrong and ours.as_llama_cpp else []
    unavoidable = [
        text
        for vocabulary in best
        for text, ids in zip(wrong, _ids(vocabulary, list(wrong)))
        if ids == wrong[text][0]
    ]
    if unavoidable:
        example = id_parting(*wrong[unavoidable[0]], theirs, "the reference")
        notes.append(f"no GGUF can hold all the rules of the reference's tokenizer, so {example}.")
    text = next((text for text in wrong if text not in unavoidable), None)
    if text is None:
        return _hidden_or_shown(ours, theirs, prompts)
    given, wanted = wrong[text]
    example = id_parting(given, wanted, theirs, "the reference")
    marks = _plain_marks(ours, theirs, set(wanted) - set(given))
    if marks:
        return _fault("token_type", f"it takes {listing(marks)} for plain text: {example}")
    target = best[-1] if best else theirs
    key, meaning = _guilty_key(ours, target, text, _ids(target, [text])[0])
    return _fault(key, f"it has another {meaning}: {example}")
