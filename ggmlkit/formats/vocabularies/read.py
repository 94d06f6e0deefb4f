"""Reading a tokenizer. Names such as tokenizer.model serve several formats, so content decides."""

from collections.abc import Callable, Container
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...checkpoint import File, TokenType, Vocabulary
from ...errors import Error
from ..reading.documents import Document
from ..reading.opening import open_file
from . import pieces, ranks, sentencepiece_model, side_files, tokenizer_bin, tokenizer_json

# Side files speak only of these.
STANDARD_NAMES = (
    "tokenizer.model",
    "tokenizer.json",
    "vocab.json",
    "tekken.json",
    pieces.LIST_NAME,
)
_FROM_TWIN = (
    "add_bos",
    "add_eos",
    "add_space",
    "space_after_special",
    "single_space",
    "minor_rules",
)


class Kind(NamedTuple):
    format: str
    description: str
    sniff: Callable[[File], bool]
    read: Callable[[File], Vocabulary]


KINDS = [
    Kind(pieces.LIST_NAME, "a WordPiece list", pieces.sniff_list, pieces.read_list),
    Kind("tokenizer.json", "a Hugging Face tokenizer", tokenizer_json.sniff, tokenizer_json.read),
    Kind("tiktoken", "a tiktoken rank list", ranks.sniff_list, ranks.read_list),
    Kind("tokenizer.pkl", "a pickled tiktoken encoding", ranks.sniff_pickle, ranks.read_pickle),
    Kind("tokenizer.bin", "a llama2.c tokenizer", tokenizer_bin.sniff, tokenizer_bin.read),
    Kind(
        "tokenizer.model",
        "a SentencePiece model",
        sentencepiece_model.sniff,
        sentencepiece_model.read,
    ),
]


def kind_of(file: File) -> Kind | None:
    return next((kind for kind in KINDS if kind.sniff(file)), None)


def _is_outdated(ours: Vocabulary, theirs: Vocabulary, added: Container[int]) -> bool:
    """A tokenizer.json that was trained further often lies beside its base's other files."""
    if theirs.kind == "other":
        return False
    for index, (token, kind) in enumerate(zip(theirs.tokens, theirs.types)):
        if kind != TokenType.NORMAL or index in added:
            continue
        if index >= len(ours) or (
            ours.types[index] == TokenType.NORMAL and ours.tokens[index] != token
        ):
            return True
    return False


def read_vocabulary(path: Path) -> Vocabulary:
    """A tokenizer's file, with what the files beside it add."""
    file = open_file(path)
    kind = kind_of(file)
    if kind is None:
        raise Error(
            f"{path} is no tokenizer that ggmlkit knows. Give a tokenizer.model, .json, .pkl or "
            ".bin."
        )
    vocabulary = kind.read(file)
    if path.name not in STANDARD_NAMES:
        return replace(vocabulary, files=file.paths)
    twin = path.with_name("tokenizer.json")
    added = dict[int, Document]()
    exact = {}
    if twin != path and twin.exists():  # it is the one that transformers runs
        theirs, added = tokenizer_json.read_with_added_tokens(open_file(twin), merges=False)
        if _is_outdated(vocabulary, theirs, added):
            note = (
                f"{path.name} has other tokens than {twin.name}. As in transformers, that is used."
            )
            return read_vocabulary(twin).noting(note)
        if vocabulary.kind == theirs.kind == "sentencepiece":
            settings = {key: getattr(theirs, key) for key in _FROM_TWIN}
            vocabulary = replace(
                vocabulary, **settings, extra_rules=(*vocabulary.extra_rules, *theirs.extra_rules)
            )
            exact = dict(theirs.originals) if theirs.extra_rules or theirs.minor_rules else {}
    beside = (path.with_name(name) for name in (*side_files.NAMES, "tokenizer.json", "merges.txt"))
    files = (path, *(other for other in beside if other != path and other.exists()))
    vocabulary = side_files.gather(vocabulary, path.parent, added)
    is_whole = exact and (vocabulary.extra_rules or vocabulary.tokens == theirs.tokens)
    return replace(
        vocabulary, files=files, originals={**vocabulary.originals, **(exact if is_whole else {})}
    )
