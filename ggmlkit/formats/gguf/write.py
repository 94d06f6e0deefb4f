"""Writing GGUF. From a GGUF source every key is kept, and only what has changed since is rewritten."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import Error, UnsupportedError, UsageError, listing
from ...quant import GGML_IDS, StorageType, ggml_type
from ...registry import Checkpoint, Tensor
from .. import hf
from ..reading.documents import Document
from ..writing.file_types import FILE_TYPES, label
from ..writing.output import OutputFile
from ..writing.target import Request, Target
from .container import typed, write_contents
from .editing import edited, removed
from .faults import is_well_aligned, missing_bytes, repeated_tokens
from .model_card import card_keys
from .model_keys import ARCHITECTURE, other_sampler_keys, own_keys, sampling_keys, stored_key
from .read import describe, shard_path
from .vocabulary_keys import NAME, PREFIXES, vocabulary_keys

VOCABULARY_ALONE = "llama"  # llama.cpp asks for an architecture even of a file without tensors
Keys = Mapping[str, Any]
# What an architecture's keys mean, or None if that is not known. It raises where they contradict the tensors.
Meaning = Callable[[Checkpoint], object]


def _unknown(listed: Checkpoint) -> None:
    return None


def _types(checkpoint: Checkpoint, request: Request) -> Mapping[str, StorageType]:
    return {name: storage for name, number in GGML_IDS.items() if (storage := ggml_type(number))}


def _of_folder(checkpoint: Checkpoint, request: Request) -> dict[str, Any]:
    keys, warnings = card_keys(checkpoint, checkpoint.tensors)
    request.warnings += warnings
    generation = checkpoint.metadata.get(hf.GENERATION_CONFIG, {}) if checkpoint.format == "hf" else {}
    return keys | other_sampler_keys(Document(generation, hf.GENERATION_CONFIG))


def _metadata(checkpoint: Checkpoint, model_keys: Keys, request: Request, for_llama_cpp: bool) -> dict[str, Any]:
    source = describe(checkpoint.metadata, {}, checkpoint.files) if checkpoint.format == "gguf" else None
    kept = dict(source.metadata) if source else {ARCHITECTURE: checkpoint.architecture or VOCABULARY_ALONE}
    changes = (
        dict(model_keys) if source or not checkpoint.tensors else _of_folder(checkpoint, request) | dict(model_keys)
    )
    if source is None or source.sampling != checkpoint.sampling:
        changes |= dict.fromkeys(sampling_keys(source.sampling) if source else ()) | sampling_keys(checkpoint.sampling)
    if checkpoint.tensors and (request.outtype or request.chose_types or source is None):
        changes |= {"general.file_type": FILE_TYPES[label(checkpoint, request)], "general.quantization_version": 2}
    if not is_well_aligned(kept):
        del kept["general.alignment"]
    vocabulary = checkpoint.vocabulary
    if vocabulary and for_llama_cpp and checkpoint.tensors and (lack := missing_bytes(vocabulary)):
        request.warn(lack)
    if source is None or source.vocabulary != vocabulary or (vocabulary and repeated_tokens(vocabulary)):
        kept = {key: value for key, value in kept.items() if not key.startswith(PREFIXES)}
        changes |= vocabulary_keys(vocabulary, request, for_llama_cpp, str((kept | changes).get(NAME, "")))
    merged = kept | {key: typed(value) for key, value in changes.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _shards(metadata: Keys, tensors: Mapping[str, Tensor], request: Request) -> list[OutputFile]:
    shards, path = request.shards(tensors), request.path
    if len(shards) == 1:
        return [write_contents(path, metadata, tensors)]
    files = []
    request.leftovers = rf"{re.escape(path.stem)}-\d{{5}}-of-\d{{5}}{re.escape(path.suffix)}"
    for number, shard in enumerate(shards):
        keys = {key: value for key, value in metadata.items() if number == 0 or key == "general.alignment"}
        split = {"no": np.uint16(number), "count": np.uint16(len(shards)), "tensors.count": np.int32(len(tensors))}
        keys |= {f"split.{key}": value for key, value in split.items()}
        files.append(write_contents(shard_path(path, path.stem, number, len(shards)), keys, shard))
    return files


def _behaviour(listed: Checkpoint, meaning: Meaning) -> object:
    """All of a file's keys that bears on logits or ids."""
    vocabulary = listed.vocabulary and replace(listed.vocabulary.with_templates({}), pad=None)
    return listed.architecture, meaning(listed) or own_keys(listed.metadata, listed.architecture).keys(), vocabulary


def _edited(metadata: Keys, tensors: Mapping[str, Tensor], request: Request, meaning: Meaning) -> dict[str, Any]:
    def behaviour(keys: Keys, fault: type[Error], flags: str) -> object:
        try:
            return _behaviour(describe(keys, tensors, (request.path,)), meaning)
        except Error as error:
            raise fault(f"with those {flags} the result would not load: {error} Leave them out.") from None

    gone = removed(metadata, request)
    result = edited({key: value for key, value in metadata.items() if key not in gone}, request)
    lost = {key: metadata[key] for key in gone if key not in result}
    with_them = behaviour(result | lost, UsageError, "--meta values")
    if lost and behaviour(result, UnsupportedError, "--remove-meta patterns") != with_them:
        cause = f"without {listing(lost)} the model may not load, or may behave otherwise"
        if not request.lossy:
            raise UnsupportedError(f"{cause}. Narrow the pattern of --remove-meta, or pass --lossy.")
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
    """`model_keys` are those that differ from a GGUF source's, and None removes one. `meaning` judges edits."""
    metadata = _metadata(checkpoint, model_keys, request, for_llama_cpp)
    if request.edits_keys:
        metadata = _edited(metadata, checkpoint.tensors, request, meaning)
    return _shards(metadata, checkpoint.tensors, request)


def copy(checkpoint: Checkpoint, request: Request, meaning: Meaning = _unknown) -> list[OutputFile]:
    changed = {f"{checkpoint.architecture}.{stored_key(name)}": value for name, value in checkpoint.overrides.items()}
    return write_model(checkpoint, changed, request, meaning=meaning)


TARGET = Target(
    copy, _types, copies_from=frozenset({"gguf"}), options=frozenset({"parts", "meta", "remove_meta"}), mixes="gguf"
)
