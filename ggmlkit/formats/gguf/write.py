"""Writing GGUF. From a GGUF source every key is kept, and only what has changed since is rewritten."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import Error, UsageError
from ...quant import GGML_IDS, StorageType, ggml_type
from ...registry import Checkpoint, Tensor
from ...schemas import Llama
from ..llama_names import ROPE_DIVISORS
from ..writing.file_types import FILE_TYPES, label
from ..writing.output import OutputFile
from ..writing.target import Request, Target
from .container import alignment_of, typed, write_contents
from .model_keys import model_keys
from .read import describe, shard_path
from .vocabulary_keys import PREFIXES, STOPS, vocabulary_keys, warn_of_unknown_rule

_TEXT_KEYS = re.compile(r".*(chat_template.*|\.pre|\.model)|general\.(name|version|description|license|size_label)")
_FLOAT_KEYS = re.compile(r".*(epsilon|freq_base|factor|\.temp|_p|penalty_repeat)")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def _types(checkpoint: Checkpoint, request: Request) -> Mapping[str, StorageType]:
    return {name: storage for name, number in GGML_IDS.items() if (storage := ggml_type(number))}


def _kept(checkpoint: Checkpoint, keys: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], bool]:
    """Of a GGUF source: its keys that still hold, those of `keys` that are news, and whether its vocabulary holds."""
    source = describe(checkpoint.metadata, checkpoint.tensors, checkpoint.files)
    before, same_vocabulary = model_keys(source), checkpoint.vocabulary == source.vocabulary
    outdated = before.keys() - keys.keys()
    if any(source.config.get(key) != checkpoint.config.get(key) for key in ("rope_scaling", "rope_factor")):
        outdated |= {f"{source.architecture}.rope.scale_linear"}
        before = {key: value for key, value in before.items() if ".rope.scaling." not in key}
    if not same_vocabulary:
        outdated |= {key for key in checkpoint.metadata if key.startswith(PREFIXES)}
    kept = {key: value for key, value in checkpoint.metadata.items() if key not in outdated}
    return kept, {key: value for key, value in keys.items() if before.get(key) != value}, same_vocabulary


def _metadata(checkpoint: Checkpoint, request: Request) -> dict[str, Any]:
    keys, from_gguf = model_keys(checkpoint), checkpoint.format == "gguf"
    kept, keys, vocabulary_is_kept = _kept(checkpoint, keys) if from_gguf else ({}, keys, False)
    if checkpoint.tensors and (request.outtype or not from_gguf):
        keys |= {"general.file_type": FILE_TYPES[label(checkpoint, request)], "general.quantization_version": 2}
    if not vocabulary_is_kept:
        vocabulary, none = checkpoint.vocabulary, {"tokenizer.ggml.model": "no_vocab"}
        keys |= vocabulary_keys(vocabulary, checkpoint.architecture, request) if vocabulary else none
    return kept | {key: typed(value) for key, value in keys.items()}


def _parse(key: str, text: str, present: Any) -> Any:
    """A value from the command line, in the type of the key that it replaces, or else the likeliest one."""
    if isinstance(present, str) or _TEXT_KEYS.fullmatch(key):
        return text
    if isinstance(present, np.bool_):
        return np.bool_(_BOOLEANS[text.strip().lower()])
    if isinstance(present, np.generic):
        return type(present)(text)
    try:
        value = json.loads(text)
    except ValueError:
        if present is not None or key.endswith(("_id", "_ids")):
            raise
        return text
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    if isinstance(value, list):
        kind = np.float32 if any(isinstance(item, float) for item in value) else np.int32
        return np.array(value, getattr(present, "dtype", np.uint32 if key == STOPS else kind)).ravel()
    if type(value) is int and (value < 0 or _FLOAT_KEYS.fullmatch(key)):
        return np.float32(value) if _FLOAT_KEYS.fullmatch(key) else np.int32(value)
    return typed(value) if isinstance(value, int | float) else text


def _repaired(metadata: dict[str, Any], checkpoint: Checkpoint, request: Request) -> dict[str, Any]:
    for key, text in request.meta.items():
        try:
            metadata[key] = value = _parse(key, text, metadata.get(key))
            beyond = key.endswith("_token_id") and not 0 <= value < len(metadata.get("tokenizer.ggml.tokens", ()))
        except (ValueError, KeyError, TypeError, OverflowError):
            raise UsageError(f"{text!r:.40} is no value for {key}. Give one of that key's type.") from None
        if beyond or key.startswith("split.") or alignment_of(metadata) is None:
            raise UsageError(f"{key} cannot be {text!r:.40} in this file. Give another value.")
    if request.meta:
        warn_of_unknown_rule(request)
        try:
            describe(metadata, checkpoint.tensors, (request.path,))
        except Error as error:
            raise UsageError(f"with those --meta values the result would not load: {error}") from None
    return metadata


def _with_rope_divisors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = dict(checkpoint.tensors)
    if checkpoint.architecture == "llama" and checkpoint.config.get("rope_scaling") == "llama3":
        earlier = tensors[ROPE_DIVISORS].numpy() if ROPE_DIVISORS in tensors else 1
        tensors[ROPE_DIVISORS] = Tensor.of(np.array(Llama.of(checkpoint).rope_divisors()) * earlier, ROPE_DIVISORS)
    return tensors


def _write(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    if checkpoint.architecture == "nanochat":
        request.warn("llama.cpp does not run the nanochat architecture. This file runs with ggmlkit eval.")
    if checkpoint.architecture == "llama" and checkpoint.format != "gguf" and checkpoint.config.get("sliding_window"):
        request.warn("the sliding window is stored, but llama.cpp's llama architecture does not apply it.")
    metadata, path = _repaired(_metadata(checkpoint, request), checkpoint, request), request.path
    tensors = _with_rope_divisors(checkpoint)
    shards = request.shards(tensors)
    if len(shards) == 1:
        return [write_contents(path, metadata, tensors)]
    files = []
    request.leftovers = rf"{re.escape(path.stem)}-\d{{5}}-of-\d{{5}}{re.escape(path.suffix)}"
    for number, shard in enumerate(shards):
        keys = metadata if number == 0 else {key: metadata[key] for key in metadata.keys() & {"general.alignment"}}
        split = {"no": np.uint16(number), "count": np.uint16(len(shards)), "tensors.count": np.int32(len(tensors))}
        keys = keys | {f"split.{key}": value for key, value in split.items()}
        files.append(write_contents(shard_path(path, path.stem, number, len(shards)), keys, shard))
    return files


TARGET = Target(
    _write,
    _types,
    architectures=frozenset({"llama", "nanochat"}),
    copies_from=frozenset({"gguf"}),
    options=frozenset({"parts", "meta"}),
    mixes="gguf",
)
