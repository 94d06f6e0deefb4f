"""Hugging Face's tokenizer.json, and GPT-2's vocab.json with its merges.txt."""

import json
from dataclasses import replace
from typing import Any

from ...checkpoint import File, TokenType, Vocabulary
from ...errors import DamagedError, Error
from ...text.bpe import ORIGINAL
from ...text.splits import GPT2
from ..reading.cursor import MAX_TOKENS
from ..reading.documents import Document, whole
from ..reading.plain_text import as_utf8, read_text
from . import tekken
from .pieces import with_unigram, with_wordpiece
from .post_processors import with_frames
from .side_files import with_added_tokens
from .tokenizer_steps import is_prefixed, steps_of, with_steps

_BPE_OPTIONS = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")


def sniff(file: File) -> bool:
    head = file.head(64)
    return head.decode(json.detect_encoding(head), "replace").lstrip().startswith("{")


def _parse(data: bytes, origin: object, *, merges: bool) -> Document:
    """From the bytes, part by part.

    As one string, a large vocabulary's 30 MB would take four times that.
    """
    import msgspec

    def parts(raw: Any) -> dict[str, Any]:
        return msgspec.json.decode(raw, type=dict[str, msgspec.Raw])

    try:
        outer = parts(data)
        has_model = "model" in outer and bytes(memoryview(outer["model"])[:1]) == b"{"
        model = parts(outer.pop("model")) if has_model else {}
        listed = model.pop("merges", None)
        values, model = (
            {key: msgspec.json.decode(raw) for key, raw in each.items()} for each in (outer, model)
        )
        if listed is not None:
            if merges:
                model["merges"] = _merges(msgspec.json.decode(listed, type=list[msgspec.Raw]))
            else:
                model["merges"] = []
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise DamagedError(
            f"{origin} is not a valid tokenizer: {error}. Repair it, or take a sound copy."
        ) from None
    return Document(values | {"model": model} if has_model else values, origin)


def _merges(listed: list[Any]) -> list[str]:
    """Older files hold "left right", and newer ones pairs."""
    import msgspec

    decode = msgspec.json.Decoder(str | list[str]).decode
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in map(decode, listed)]


def read(file: File) -> Vocabulary:
    return read_with_added_tokens(file)[0]


def read_with_added_tokens(
    file: File, *, merges: bool = True
) -> tuple[Vocabulary, dict[int, Document]]:
    """Without its merges the vocabulary cannot encode, but has all its settings."""
    data = as_utf8(whole(file), file.path)
    document = _parse(data, file.path, merges=merges)
    if tekken.is_tekken(document):
        return tekken.read(document), {}
    if not isinstance(document.values.get("model"), dict):
        return _read_plain(file, document), {}
    model = document.section("model")
    tokens = _tokens(file, model.values.get("vocab"))
    vocabulary = Vocabulary(
        "other",
        tokens,
        _types(tokens),
        originals={ORIGINAL: data},
        origin=str(file.path),
        add_bos=False,
    )
    steps = [
        *steps_of(document.section("normalizer")),
        *steps_of(document.section("pre_tokenizer")),
    ]
    kind = _kind_of(model)
    if kind == "WordPiece":
        vocabulary = with_wordpiece(vocabulary, steps, model)
    elif kind == "Unigram":
        vocabulary = with_unigram(vocabulary, steps, model)
    elif kind == "BPE":
        merge_list = tuple(model.items("merges", str))
        vocabulary = replace(
            vocabulary, merges=merge_list, whole_words=model.get("ignore_merges", False)
        )
        vocabulary = with_steps(vocabulary, steps, model)
    added = {token.need("id", int): token for token in document.sections("added_tokens")}
    vocabulary = with_added_tokens(vocabulary, added)
    for step in steps_of(document.section("post_processor")):
        vocabulary = with_frames(vocabulary, step)
    extra_rules = [
        f"BPE option {key}"
        for key in _BPE_OPTIONS
        if kind == "BPE" and vocabulary.kind != "other" and model.values.get(key)
    ]
    typed = [token for token in added.values() if not token.get("special", False)]
    if any(token.get("single_word", False) for token in typed):
        extra_rules.append("added tokens that must be whole words (single_word)")
    if any(token.get("normalized", False) for token in typed):
        minor_rules = []
        if is_prefixed(steps):
            minor_rules.append("rule for the spaces beside normalised added tokens")
        if vocabulary.normalisers:
            minor_rules.append("search for added tokens in normalised text")
        vocabulary = replace(vocabulary, minor_rules=(*vocabulary.minor_rules, *minor_rules))
    return replace(vocabulary, extra_rules=(*vocabulary.extra_rules, *extra_rules)), added


def _kind_of(model: Document) -> str:
    """The first files do not say."""
    signs = {"merges": "BPE", "max_input_chars_per_word": "WordPiece", "unk_id": "Unigram"}
    return model.get("type", next((kind for key, kind in signs.items() if key in model), ""))


def _read_plain(file: File, document: Document) -> Vocabulary:
    if len(document.values) < 256 or set(map(type, document.values.values())) != {int}:
        raise Error(
            f"{file.path} is JSON, but neither a model nor a tokenizer. "
            "Give the model's file or folder."
        )
    tokens = _tokens(file, document.values)
    beside = file.path.with_name("merges.txt")
    lines = read_text(beside).splitlines() if beside.exists() else []
    merges = tuple(
        line for line in lines if line.count(" ") == 1 and not line.startswith("#version")
    )
    kind: Any = "bpe" if merges else "other"
    return Vocabulary(
        kind,
        tokens,
        _types(tokens),
        merges=merges,
        splits=(GPT2,),
        add_bos=False,
        origin=str(file.path),
    )


def _tokens(file: File, vocab: Any) -> tuple[str, ...]:
    if isinstance(vocab, list) and all(
        isinstance(pair, list) and pair and type(pair[0]) is str for pair in vocab
    ):
        return tuple(pair[0] for pair in vocab)
    most = min(MAX_TOKENS, 2 * len(vocab) + 4096) if isinstance(vocab, dict) else 0
    if not most or not all(type(index) is int and 0 <= index < most for index in vocab.values()):
        raise file.damaged("its vocabulary is not a table of tokens and their ids")
    by_id = {index: token for token, index in vocab.items()}
    return tuple(by_id.get(index, f"[PAD{index}]") for index in range(max(by_id, default=-1) + 1))


def _types(tokens: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(
        TokenType.UNUSED if token == f"[PAD{n}]" else TokenType.NORMAL
        for n, token in enumerate(tokens)
    )


def with_own_merges(vocabulary: Vocabulary) -> Vocabulary:
    """Pieces with their tokenizer.json's merges, which are dropped at first: for most, the scores
    say as much.
    """
    if (
        vocabulary.kind != "sentencepiece"
        or vocabulary.add_space
        or ORIGINAL not in vocabulary.originals
    ):
        return vocabulary
    model = _parse(vocabulary.originals[ORIGINAL], vocabulary.origin, merges=True).section("model")
    return replace(vocabulary, merges=tuple(model.items("merges", str)))
