"""`load`: from a path or a hub name to a checked checkpoint with its tokenizer."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import formats
from .errors import DamagedError, Error
from .formats import hub
from .formats.vocabularies import finding
from .registry import Checkpoint, Vocabulary
from .schemas import SCHEMAS, schema_of
from .schemas.overriding import overridden

Location = str | os.PathLike[str]


def load(path: Location, *, tokenizer: Location | None = None, config: Mapping[str, Any] | None = None) -> Checkpoint:
    """Open a model without reading its weights.

    `path` is a file, a folder, any piece of a split model, or `hf:OWNER/NAME[@REVISION][/FILE]`.
    `tokenizer` replaces the vocabulary, and `config` overrides values such as `norm_eps`.
    """
    try:
        checkpoint = _checked(formats.read(_locate(path)))
        if tokenizer is not None:
            checkpoint = _with_tokenizer(checkpoint, formats.read(_locate(tokenizer)))
        elif checkpoint.vocabulary is None and "vocab_size" in checkpoint.config:
            checkpoint = finding.with_nearby_vocabulary(checkpoint)
        elif checkpoint.vocabulary and checkpoint.architecture in SCHEMAS:
            checkpoint = _with_own_vocabulary(checkpoint, checkpoint.vocabulary)
    except OSError as error:
        raise Error(f"cannot read {error.filename or path}: {error.strerror or error}. Check the path.") from None
    if checkpoint.vocabulary:
        checkpoint = checkpoint.noting(*checkpoint.vocabulary.notes)
    if checkpoint.tokenizer_fault:
        checkpoint = checkpoint.noting(checkpoint.tokenizer_fault)
    return overridden(checkpoint, config) if config else checkpoint


def as_checkpoint(model: Location | Checkpoint) -> Checkpoint:
    return model if isinstance(model, Checkpoint) else load(model)


def _locate(location: Location) -> Path:
    return hub.fetch(location) if isinstance(location, str) and location.startswith(hub.PREFIX) else Path(location)


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    """Extra tensors make another kind of model, which can be listed. Missing or misshapen ones are damage."""
    if (kind := schema_of(checkpoint)) is None:
        return checkpoint
    schema = kind.of(checkpoint)
    if obstacles := schema.obstacles(checkpoint.tensors):
        return replace(checkpoint, obstacles=tuple(obstacles))
    if fault := schema.fault(checkpoint.tensors):
        size = checkpoint.files[0].stat().st_size
        raise DamagedError(
            f"{checkpoint.name} ({size:,} bytes) is not a whole {checkpoint.architecture} model: {fault}. "
            "Download it again."
        )
    return checkpoint


def _with_tokenizer(checkpoint: Checkpoint, source: Checkpoint) -> Checkpoint:
    if source.vocabulary is None and source.tensors and "vocab_size" in source.config:
        source = finding.with_nearby_vocabulary(source)
    vocabulary = finding.fitted(replace(source.require_vocabulary(), origin=source.name), checkpoint)
    if (own := checkpoint.vocabulary) and own.tokens == vocabulary.tokens:  # the same tokens keep their uses
        vocabulary = replace(
            vocabulary,
            chat_template=vocabulary.chat_template or own.chat_template,
            stops=vocabulary.stops or tuple(index for index in own.end_ids if index != vocabulary.eos),
        )
    return replace(checkpoint, vocabulary=vocabulary, files=(*checkpoint.files, *source.files))


def _with_own_vocabulary(checkpoint: Checkpoint, vocabulary: Vocabulary) -> Checkpoint:
    try:
        return replace(checkpoint, vocabulary=finding.fitted(vocabulary, checkpoint))
    except Error as error:
        return replace(checkpoint, vocabulary=None, tokenizer_fault=str(error))
