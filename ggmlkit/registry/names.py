"""Tensor names. ggmlkit's own are GGUF's."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from .tensor import Tensor

EMBEDDING, OUTPUT, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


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
