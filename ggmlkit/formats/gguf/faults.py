"""What llama.cpp would abort on or misread in a GGUF's keys, whoever wrote them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import listing
from ...registry import Checkpoint, Vocabulary
from ...registry.vocabulary import BYTE_PIECE
from ...text.conversation import syntax_error
from ..writing.file_types import FILE_TYPES, GUESSED, main_type
from .container import alignment_of


def repeated_tokens(vocabulary: Vocabulary) -> list[str]:
    if len(vocabulary.ids) == len(vocabulary):
        return []
    return [token for token, count in Counter(vocabulary.tokens).items() if token and count > 1]


def missing_bytes(vocabulary: Vocabulary) -> str | None:
    if vocabulary.kind == "sentencepiece" and sum(bool(BYTE_PIECE.fullmatch(token)) for token in vocabulary.ids) < 256:
        return "the vocabulary lacks byte tokens, so llama.cpp aborts on a character that has no token of its own."
    return None


def is_well_aligned(metadata: Mapping[str, Any]) -> bool:
    return (alignment_of(metadata) or 0).bit_count() == 1


def faults(listed: Checkpoint) -> Iterator[str]:
    """llama.cpp does not load a file that has one. Converting to GGUF again mends them."""
    if listed.vocabulary and (tokens := repeated_tokens(listed.vocabulary)):
        yield f"it holds the tokens {listing(map(repr, tokens))} more than once"
    if not is_well_aligned(listed.metadata):
        yield "its general.alignment is no power of two"


def remarks(listed: Checkpoint) -> Iterator[str]:
    if listed.vocabulary and (remark := missing_bytes(listed.vocabulary)):
        yield remark
    for name, template in listed.vocabulary.templates.items() if listed.vocabulary else ():
        if error := syntax_error(template):
            yield f"the {name} chat template does not compile ({error}). Replace it with convert --meta."
    stated, main = listed.metadata.get("general.file_type"), main_type(listed.tensors.values())
    label = next((name for name, number in FILE_TYPES.items() if str(number) == str(stated) != str(GUESSED)), None)
    matrices = [tensor for tensor in listed.tensors.values() if len(tensor.shape) > 1]
    # Mixes and their fallbacks vary, so only floats and codes can be told apart.
    if (
        label
        and matrices
        and not any(tensor.storage.quantised == ("q" in label or "fp4" in label) for tensor in matrices)
    ):
        yield f"general.file_type says {label}, and most weights are {main}. Correct it with convert --meta."
