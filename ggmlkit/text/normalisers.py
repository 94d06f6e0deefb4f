"""The changes that some tokenizers make to a text before they split it, as steps of a
tokenizer.json.
"""

from typing import Any

from ..checkpoint.vocabulary import SPACE

LOWERCASE = "lower-casing"
NO_ACCENTS = "removal of accents"  # which only WordPiece has
SINGLE_SPACES = "joining of spaces"
NO_JOINERS = "removal of a non-joiner after a bracket"
SPACED_LINES = "space before each line"


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


STEPS = {
    LOWERCASE: [{"type": "Lowercase"}],
    SINGLE_SPACES: [_replace(r"\s+", " ")],
    NO_JOINERS: [_replace("(?<=[\\[<])\u200c", "")],
    # Only where a line has none. The library cannot replace an empty match, so the first line's is
    # taken back.
    SPACED_LINES: [
        _replace(rf"\n(?=[^\n{SPACE}])", f"\n{SPACE}"),
        {"type": "Prepend", "prepend": SPACE},
        _replace(rf"\A{SPACE}(?=[\n{SPACE}])", ""),
    ],
}
