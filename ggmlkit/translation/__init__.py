"""Between a file's own terms and ggmlkit's, by each family's tables, in both directions.

reading, targets       the way in, and the formats that a family can be written in
config, tensors        what all containers share: settings from keys, and tensors by the table
gguf, hf/, ggml        the containers that hold many families
mmproj, seeing         a vision tower in its own GGUF, and finding a model's
embedders              what embedders and rerankers need beside their settings
native/                the formats that hold one family only
"""

from .hf import is_quantised_folder, part_tensors
from .overriding import overridden
from .reading import (
    build_graph,
    canonical,
    canonical_if_sound,
    embedder_of,
    family_of,
    head_of,
    is_buffer,
    read,
    require_canonical,
    runs,
    tokenizer_needs,
    translated,
    with_vocabulary,
)
from .seeing import projector_near, projector_of, tower_tensors
from .targets import FORMATS, all_targets, copier, is_fit_to_copy, targets_of

__all__ = [
    "FORMATS",
    "all_targets",
    "build_graph",
    "canonical",
    "canonical_if_sound",
    "copier",
    "embedder_of",
    "family_of",
    "head_of",
    "is_buffer",
    "is_fit_to_copy",
    "is_quantised_folder",
    "overridden",
    "part_tensors",
    "projector_near",
    "projector_of",
    "read",
    "require_canonical",
    "runs",
    "targets_of",
    "tokenizer_needs",
    "tower_tensors",
    "translated",
    "with_vocabulary",
]
