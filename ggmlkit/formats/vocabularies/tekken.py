"""Mistral's tekken.json: special ids, then byte strings by rank, cut to the model's size."""

import base64
import binascii

from ...checkpoint import TokenType, Vocabulary
from ...checkpoint.vocabulary import spell
from ...errors import DamagedError
from ..reading.cursor import MAX_TOKENS
from ..reading.documents import Document

# Those of the first files, which do not list them.
_FIRST_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_ROLES = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"}


def is_tekken(document: Document) -> bool:
    return isinstance(document.values.get("vocab"), list) and isinstance(
        document.values.get("config"), dict
    )


def read(document: Document) -> Vocabulary:
    config = document.section("config")
    size = config.size("default_vocab_size")
    count = config.size("default_num_special_tokens")
    if not count < size <= MAX_TOKENS:
        raise config.wrong(
            "default_vocab_size", f"above the count of special tokens, and at most {MAX_TOKENS:,}"
        )
    listed = {
        entry.need("rank", int): entry.need("token_str", str)
        for entry in document.sections("special_tokens")
    }
    named = listed or dict(enumerate(_FIRST_SPECIALS.split()))
    specials = [named.get(index, f"<SPECIAL_{index}>") for index in range(count)]
    ranked = sorted(document.sections("vocab"), key=lambda entry: entry.need("rank", int))[
        : size - count
    ]
    try:
        words = [
            spell(base64.b64decode(entry.need("token_bytes", str).encode(), validate=True))
            for entry in ranked
        ]
    except binascii.Error:
        raise DamagedError(
            f"{document.origin} has token_bytes that are not base64. Take a sound copy."
        ) from None
    roles = {
        role: specials.index(token) if token in specials else None for role, token in _ROLES.items()
    }
    return Vocabulary(
        "ranks",
        (*specials, *words),
        (TokenType.CONTROL,) * count + (TokenType.NORMAL,) * len(words),
        splits=(config.need("pattern", str),),
        whole_words=True,
        bos=roles["bos"],
        eos=roles["eos"],
        unk=roles["unk"],
        pad=roles["pad"],
        add_bos=roles["bos"] is not None,
        origin=str(document.origin),
    )
