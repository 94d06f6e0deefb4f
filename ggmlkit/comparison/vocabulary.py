"""How two vocabularies differ: in their fields, and in the ids that they give."""

from typing import Any

from ..checkpoint import Vocabulary
from ..text.tokenizer import Tokenizer
from .settings import changes

_SETTINGS = (
    "kind", "bos", "eos", "stops", "add_bos", "add_space", "splits", "nfc", "normalisers",
    "drops_spaces", "chat_template",
)  # fmt: skip
_LISTS = ("tokens", "types", "scores", "merges")


def _settings(vocabulary: Vocabulary | None) -> dict[str, Any]:
    if vocabulary is None:
        return {}
    return {"size": len(vocabulary)} | {key: getattr(vocabulary, key) for key in _SETTINGS}


def vocabulary_changes(ours: Vocabulary | None, theirs: Vocabulary | None) -> dict[str, Any]:
    found: dict[str, Any] = changes(_settings(ours), _settings(theirs))
    if ours is None or theirs is None:
        return found
    for field in _LISTS:
        pairs = list(zip(getattr(ours, field), getattr(theirs, field)))
        differing = [index for index, pair in enumerate(pairs) if pair[0] != pair[1]]
        if differing:
            first = differing[0]
            found[field] = {"count": len(differing), "first_id": first, "first": list(pairs[first])}
    return found


def can_encode(vocabulary: Vocabulary | None) -> bool:
    if vocabulary is None or vocabulary.kind == "other":
        return False
    return bool(vocabulary.splits or vocabulary.scores or vocabulary.drops_spaces)


def give_same_ids(
    ours: Vocabulary | None, theirs: Vocabulary | None, text: str, *, bos: bool
) -> bool:
    """Where one of them cannot encode, nothing speaks against it."""
    if not (ours and theirs and can_encode(ours) and can_encode(theirs)):
        return True
    return Tokenizer(ours).encode(text, bos=bos) == Tokenizer(theirs).encode(text, bos=bos)
