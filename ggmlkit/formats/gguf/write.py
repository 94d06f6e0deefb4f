"""Writing GGUF. A GGUF source keeps every key, and only what has changed is rewritten."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...errors import Error, UnsupportedError, UsageError, listing
from ...quant import GGML_IDS, StorageType, ggml_type
from .. import hf
from ..reading.documents import Document
from ..writing.file_types import FILE_TYPES, label
from ..writing.output import OutputFile
from ..writing.target import Request, Target
from .container import typed, write_contents
from .editing import edited, removed
from .faults import is_well_aligned, missing_bytes, repeated_tokens
from .model_card import NAME, as_fine_tune, card_keys
from .model_keys import ARCHITECTURE, other_sampler_keys, own_keys, sampling_keys
from .piece_keys import TYPE_COUNT
from .read import describe, shard_path
from .vocabulary_keys import PREFIXES, vocabulary_keys

VOCABULARY_ALONE = "llama"  # llama.cpp asks for an architecture even of a file without tensors
Keys = Mapping[str, Any]
# What an architecture's keys mean, or None if that is not known. It raises where they contradict
# the tensors.
Meaning = Callable[[Checkpoint], object]


def _unknown(stored: Checkpoint) -> None:
    return None


def _types(checkpoint: Checkpoint, request: Request) -> Mapping[str, StorageType]:
    return {name: storage for name, number in GGML_IDS.items() if (storage := ggml_type(number))}


def _of_folder(checkpoint: Checkpoint, request: Request) -> dict[str, Any]:
    keys, warnings = card_keys(checkpoint, checkpoint.tensors)
    for warning in warnings:
        request.warn(warning)
    if checkpoint.format == "hf":
        generation = checkpoint.metadata.get(hf.GENERATION_CONFIG, {})
    else:
        generation = {}
    return keys | other_sampler_keys(Document(generation, hf.GENERATION_CONFIG))


def _metadata(
    checkpoint: Checkpoint, model_keys: Keys, request: Request, for_llama_cpp: bool
) -> dict[str, Any]:
    source = None
    if checkpoint.format == "gguf":
        source = describe(checkpoint.metadata, {}, checkpoint.files)
    keys: dict[str, Any] = {ARCHITECTURE: checkpoint.architecture or VOCABULARY_ALONE}
    if source:
        keys = dict(source.metadata)
    elif checkpoint.tensors:
        keys |= _of_folder(checkpoint, request)
    if checkpoint.lineage and checkpoint.tensors:
        keys = as_fine_tune(keys, checkpoint.lineage)
    keys |= model_keys
    if source is None or source.sampling != checkpoint.sampling:
        keys |= dict.fromkeys(sampling_keys(source.sampling if source else {}))
        keys |= sampling_keys(checkpoint.sampling)
    if checkpoint.tensors and (request.outtype or request.chose_types or source is None):
        keys["general.file_type"] = FILE_TYPES[label(checkpoint, request)]
        keys["general.quantization_version"] = 2
    if not is_well_aligned(keys):
        del keys["general.alignment"]

    vocabulary = checkpoint.vocabulary
    if vocabulary and for_llama_cpp and checkpoint.tensors and (lack := missing_bytes(vocabulary)):
        request.warn(lack)
    is_repeating = vocabulary is not None and repeated_tokens(vocabulary)
    if source is None or source.vocabulary != vocabulary or is_repeating:
        keys = {key: keys[key] for key in keys if key == TYPE_COUNT or not key.startswith(PREFIXES)}
        keys |= vocabulary_keys(vocabulary, request, for_llama_cpp, str(keys.get(NAME, "")))
        keys |= {key: value for key, value in model_keys.items() if key.startswith(PREFIXES)}
    return {key: typed(value) for key, value in keys.items() if value is not None}


def _shards(metadata: Keys, tensors: Mapping[str, Tensor], request: Request) -> list[OutputFile]:
    shards = request.shards(tensors)
    path = request.path
    if len(shards) == 1:
        return [write_contents(path, metadata, tensors)]
    files = []
    for number, shard in enumerate(shards):
        keys = {
            key: value
            for key, value in metadata.items()
            if number == 0 or key == "general.alignment"
        }
        split = {
            "no": np.uint16(number),
            "count": np.uint16(len(shards)),
            "tensors.count": np.int32(len(tensors)),
        }
        keys |= {f"split.{key}": value for key, value in split.items()}
        files.append(write_contents(shard_path(path, path.stem, number, len(shards)), keys, shard))
    files[0].supersedes = rf"{re.escape(path.stem)}-\d{{5}}-of-\d{{5}}{re.escape(path.suffix)}"
    return files


def _behaviour(stored: Checkpoint, meaning: Meaning) -> object:
    """All of a file's keys that bears on logits or ids."""
    vocabulary = stored.vocabulary and replace(stored.vocabulary.with_templates({}), pad=None)
    return (
        stored.architecture,
        meaning(stored) or own_keys(stored.metadata, stored.architecture).keys(),
        vocabulary,
    )


def _edited(
    metadata: Keys, tensors: Mapping[str, Tensor], request: Request, meaning: Meaning
) -> dict[str, Any]:
    def behaviour(keys: Keys, fault: type[Error], flags: str) -> object:
        try:
            return _behaviour(describe(keys, tensors, (request.path,)), meaning)
        except Error as error:
            raise fault(
                f"with those {flags} the result would not load: {error} Leave them out."
            ) from None

    gone = removed(metadata, request)
    result = edited({key: value for key, value in metadata.items() if key not in gone}, request)
    lost = {key: metadata[key] for key in gone if key not in result}
    with_them = behaviour(result | lost, UsageError, "--meta values")
    if lost and behaviour(result, UnsupportedError, "--remove-meta patterns") != with_them:
        cause = f"without {listing(lost)} the model may not load, or may behave otherwise"
        if not request.lossy:
            raise UnsupportedError(
                f"{cause}. Narrow the pattern of --remove-meta, or pass --lossy."
            )
        request.warn(f"{cause}.")
    return result


def write_model(
    checkpoint: Checkpoint,
    model_keys: Keys,
    request: Request,
    *,
    meaning: Meaning = _unknown,
    for_llama_cpp: bool = True,
) -> list[OutputFile]:
    """`model_keys` are those that differ from a GGUF source's, and None removes one.

    `meaning` judges edits.
    """
    metadata = _metadata(checkpoint, model_keys, request, for_llama_cpp)
    if request.edits_keys:
        metadata = _edited(metadata, checkpoint.tensors, request, meaning)
    return _shards(metadata, checkpoint.tensors, request)


def copy(checkpoint: Checkpoint, request: Request, **options: Any) -> list[OutputFile]:
    changed = {
        f"{checkpoint.architecture}.{name}": value for name, value in checkpoint.overrides.items()
    }
    return write_model(checkpoint, changed, request, **options)


TARGET = Target(
    copy,
    _types,
    copies_from=frozenset({"gguf"}),
    options=frozenset({"parts", "meta", "remove_meta"}),
    mixes="gguf",
)
