"""One file for each family, and what the rest of ggmlkit asks of them.

base           what a family is made of, and the layers that families share
translation    between our terms and those of GGUF, Hugging Face and ggml's examples, by each family's tables
native         the formats that hold one family only
"""

from ..errors import UnsupportedError
from ..graph import Graph
from ..graph.ops import Concatenation
from ..registry import Checkpoint
from .base import Architecture, Transformer, Weights
from .base.families import families
from .translation.gguf import meaning_of_keys
from .translation.hf import is_quantised_folder
from .translation.overriding import overridden
from .translation.reading import (
    canonical,
    canonical_if_sound,
    family_of,
    is_buffer,
    read,
    read_as_listed,
    require_canonical,
    tokenizer_needs,
)
from .translation.targets import FORMATS, all_targets, targets_of

__all__ = [
    "FORMATS",
    "Architecture",
    "all_targets",
    "build_graph",
    "canonical",
    "canonical_if_sound",
    "families",
    "family_of",
    "is_buffer",
    "is_quantised_folder",
    "meaning_of_keys",
    "overridden",
    "read",
    "read_as_listed",
    "require_canonical",
    "runs",
    "targets_of",
    "tokenizer_needs",
]  # fmt: skip


def runs(checkpoint: Checkpoint) -> bool:
    """Whether a canonical checkpoint is a language model that ggmlkit can run."""
    return issubclass(family_of(checkpoint) or Architecture, Transformer)


def build_graph(checkpoint: Checkpoint, *, hidden_states: bool = False) -> Graph:
    """It ends in the logits, or else in all the layers' results."""
    family, checkpoint = require_canonical(checkpoint, "run")
    if not issubclass(family, Transformer):
        raise UnsupportedError(f"{checkpoint.name} {family.unrunnable}")
    weights = Weights(checkpoint.tensors)
    logits = family.of_whole(checkpoint, "run").forward(weights)
    return Graph(Concatenation(tuple(weights.hidden_states)) if hidden_states else logits, weights.vectors)
