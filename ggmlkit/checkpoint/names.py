"""Tensor names. ggmlkit's own are GGUF's."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from .tensor import Tensor

EMBEDDING = "token_embd.weight"
OUTPUT = "output.weight"
ROPE_DIVISORS = "rope_freqs.weight"
_LAYER = re.compile(r"^blk\.(\d{1,9})\.")


def layer_prefix(index: int) -> str:
    return f"blk.{index}."


def layer_of(name: str) -> int | None:
    """3 for `blk.3.attn_q.weight`."""
    found = _LAYER.match(name)
    return int(found[1]) if found else None


def without_layer(name: str) -> str:
    """What the tensors of one kind have in common: `attn_q.weight` for `blk.3.attn_q.weight`."""
    return _LAYER.sub("", name, 1)


def role(name: str) -> str:
    """`attn_q` for `blk.3.attn_q.weight`."""
    return name.removesuffix(".weight").rpartition(".")[2]


def matching(tensors: Mapping[str, Tensor], glob: str) -> dict[str, Tensor]:
    """By our name, with or without .weight, by its role, or by the file's name."""

    def spellings(name: str) -> tuple[str, ...]:
        return name, name.removesuffix(".weight"), role(name), tensors[name].source_name

    return {
        name: tensor
        for name, tensor in tensors.items()
        if any(spelling == glob or fnmatchcase(spelling, glob) for spelling in spellings(name))
    }


def with_alias(name: str, tensor: Tensor) -> str:
    """For a message: our name, and the file's if that differs."""
    return name if tensor.source_name in ("", name) else f"{name} ({tensor.source_name})"
