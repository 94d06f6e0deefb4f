"""`load`: from a path or a hub name to a checked checkpoint with its tokenizer."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import architectures
from .errors import Error
from .formats import hub
from .formats.vocabularies.finding import Needs, find_near, fitted
from .registry import Checkpoint

Location = str | os.PathLike[str]


def load(
    path: Location,
    *,
    tokenizer: Location | None = None,
    config: Mapping[str, Any] | None = None,
    canonical: bool = False,
) -> Checkpoint:
    """Open a model, and leave its weights in their files.

    `path` is a file, a folder, any piece of a split model, or `hf:OWNER/NAME[@REVISION][/FILE]`.
    `tokenizer` replaces the vocabulary, and `config` overrides values such as `norm_eps`.
    `canonical` gives ggmlkit's tensor names and config keys for every architecture that it knows.
    """
    try:
        checkpoint = _read(path)
        if tokenizer is None:
            checkpoint = _with_own_tokenizer(checkpoint)
        else:
            checkpoint = _with_tokenizer_of(checkpoint, _read(tokenizer))
    except OSError as error:
        raise Error(f"cannot read {error.filename or path}: {error.strerror or error}. Check the path.") from None
    if checkpoint.vocabulary:
        checkpoint = checkpoint.noting(*checkpoint.vocabulary.notes)
    if checkpoint.tokenizer_fault:
        checkpoint = checkpoint.noting(checkpoint.tokenizer_fault)
    if config:
        checkpoint = architectures.overridden(checkpoint, config)
    return architectures.require_canonical(checkpoint, "translate")[1] if canonical else checkpoint


def as_checkpoint(model: Location | Checkpoint) -> Checkpoint:
    return model if isinstance(model, Checkpoint) else load(model)


def _read(location: Location) -> Checkpoint:
    on_hub = isinstance(location, str) and location.startswith(hub.PREFIX)
    return architectures.read(hub.fetch(str(location)) if on_hub else Path(location))


def _needs(checkpoint: Checkpoint) -> Needs:
    """Where the file's own config does not count the tokens, its family does."""
    counted = "vocab_size" in checkpoint.config
    return architectures.tokenizer_needs(checkpoint if counted else architectures.canonical_if_sound(checkpoint))


def _with_own_tokenizer(checkpoint: Checkpoint) -> Checkpoint:
    """A tokenizer that cannot be used is an error only to whoever needs one, so the cause is kept."""
    try:
        if checkpoint.vocabulary is None:
            needs = _needs(checkpoint)
            found = find_near(checkpoint.files[0], needs) if needs.rows or "vocab_size" in checkpoint.config else None
            return replace(checkpoint, vocabulary=found, files=(*checkpoint.files, *(found.files if found else ())))
        if checkpoint.canonical:
            return replace(checkpoint, vocabulary=fitted(checkpoint.vocabulary, _needs(checkpoint)))
    except Error as error:
        return replace(checkpoint, vocabulary=None, tokenizer_fault=str(error))
    return checkpoint


def _with_tokenizer_of(checkpoint: Checkpoint, source: Checkpoint) -> Checkpoint:
    if source.vocabulary is None:
        source = _with_own_tokenizer(source)
    elif source.vocabulary.kind == "other":  # its family may know how to make a tokenizer of the list
        source = architectures.canonical_if_sound(source)
    vocabulary = fitted(replace(source.require_vocabulary(), origin=source.name), _needs(checkpoint))
    if (own := checkpoint.vocabulary) and own.tokens == vocabulary.tokens:  # the same tokens keep their uses
        vocabulary = replace(
            vocabulary,
            chat_template=vocabulary.chat_template or own.chat_template,
            stops=vocabulary.stops or tuple(index for index in own.end_ids if index != vocabulary.eos),
        )
    return replace(checkpoint, vocabulary=vocabulary, files=(*checkpoint.files, *source.files))
