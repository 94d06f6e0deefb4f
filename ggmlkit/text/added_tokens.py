"""Tokens that are found in raw text before any merging, and the spaces that some of them take
along.
"""

import re
import string
from collections.abc import Mapping, Sequence

from ..checkpoint import Vocabulary

Parts = list[str | int]  # stretches of text, and the ids between them


def leftmost_first(text: str, tokens: Mapping[str, int]) -> Parts:
    """As the tokenizers library finds them."""
    present = sorted((token for token in tokens if token in text), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
    return [tokens[piece] if number % 2 else piece for number, piece in enumerate(pieces)]


def longest_first(text: str, tokens: Mapping[str, int]) -> Parts:
    """As llama.cpp does. It differs only where two tokens overlap."""
    parts: Parts = [text]
    for token in sorted(
        (token for token in tokens if token in text), key=lambda token: -len(token.encode())
    ):
        one = {token: tokens[token]}
        parts = [
            each
            for part in parts
            for each in (leftmost_first(part, one) if isinstance(part, str) else [part])
        ]
    return parts


def stripped(parts: Sequence[str | int], vocabulary: Vocabulary) -> Parts:
    """Without empty text, and without the white space beside tokens that have lstrip or rstrip."""
    parts = [part for part in parts if part != ""]
    spaces = string.whitespace if vocabulary.as_llama_cpp else None
    kept: Parts = []
    for before, part, after in zip([None, *parts], parts, [*parts[1:], None]):
        if isinstance(part, str):
            part = part.lstrip(spaces) if before in vocabulary.rstrip else part
            part = part.rstrip(spaces) if after in vocabulary.lstrip else part
        kept += [] if part == "" else [part]
    return kept
