"""How two vocabularies differ: in their fields, and in the ids that they give."""

from dataclasses import fields
from itertools import zip_longest
from typing import Any

from ..checkpoint import Vocabulary
from ..text.splits import canonical
from ..text.tokenizer import Tokenizer
from .settings import changes

_LISTS = ("tokens", "types", "scores", "merges")
_SETTINGS = [each.name for each in fields(Vocabulary) if each.compare and each.name not in _LISTS]
_OF_SENTENCEPIECE = ("add_space", "space_after_special", "single_space")


def _settings(vocabulary: Vocabulary | None) -> dict[str, Any]:
    if vocabulary is None:
        return {}
    idle = () if vocabulary.kind == "sentencepiece" else _OF_SENTENCEPIECE
    settings = {key: getattr(vocabulary, key) for key in _SETTINGS if key not in idle}
    return settings | {"size": len(vocabulary), "splits": tuple(map(canonical, vocabulary.splits))}


def vocabulary_changes(ours: Vocabulary | None, theirs: Vocabulary | None) -> dict[str, Any]:
    found: dict[str, Any] = changes(_settings(ours), _settings(theirs))
    if ours is None or theirs is None:
        return found
    for name in _LISTS:
        lists = getattr(ours, name), getattr(theirs, name)
        # Where one kind has no scores or no merges, the other field stands for them.
        pairs = list(zip_longest(*lists)) if all(lists) and lists[0] != lists[1] else []
        differing = [index for index, pair in enumerate(pairs) if pair[0] != pair[1]]
        if differing:
            first = differing[0]
            found[name] = {"count": len(differing), "first_id": first, "first": list(pairs[first])}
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
