"""`load`: from a path or a hub name to a checked checkpoint with its tokenizer."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from . import architectures
from .arguments import checked
from .errors import DamagedError, Error, UsageError
from .formats import adapter_files, hub
from .formats.vocabularies.finding import Needs, find_near, fitted
from .registry import Checkpoint

Location = str | os.PathLike[str]
Scaled = tuple[Location, float]
Adapters = Location | Scaled | Sequence[Location | Scaled] | Mapping[Location, float] | None


@checked
def load(
    path: Location,
    *,
    tokenizer: Location | None = None,
    config: Mapping[str, Any] | None = None,
    canonical: bool = False,
    lora: Adapters = (),
    lora_scaled: Adapters = (),
) -> Checkpoint:
    """Open a model, and leave its weights in their files.

    `path` is a file, a folder, any piece of a split model, or `hf:OWNER/NAME[@REVISION][/FILE]`.
    `tokenizer` replaces the vocabulary, and `config` overrides values such as `norm_eps`.
    `canonical` gives ggmlkit's tensor names and config keys for every architecture that it knows.
    `lora` and `lora_scaled` are adapters to merge in, lazily: each a path, or a pair of a path and a scale.
    """
    if scaled := _scaled(lora, lora_scaled):
        base = load(path, config=config)
        return _with_adapters(base, scaled, tokenizer)
    with _reading(path):
        checkpoint = _read(path)
        if tokenizer is None:
            checkpoint = _with_own_tokenizer(checkpoint)
        else:
            checkpoint = _with_tokenizer_of(checkpoint, _read(tokenizer))
    if checkpoint.vocabulary:
        checkpoint = checkpoint.noting(*checkpoint.vocabulary.notes)
    if checkpoint.tokenizer_fault:
        checkpoint = checkpoint.noting(checkpoint.tokenizer_fault)
    if config:
        checkpoint = architectures.overridden(checkpoint, config)
    return architectures.require_canonical(checkpoint, "translate")[1] if canonical else checkpoint


def load_for_keys(path: Location, **options: Any) -> Checkpoint:
    """`load`, for whoever wants to see or to mend a GGUF's keys, even if they contradict its tensors."""
    try:
        return load(path, **options)
    except DamagedError:
        listed = None if any(options.values()) else architectures.read_as_listed(_located(path))
        if listed is None or listed.format != "gguf":
            raise
        return listed


@checked
def as_checkpoint(
    model: Location | Checkpoint, lora: Adapters = (), lora_scaled: Adapters = (), *, for_keys: bool = False
) -> Checkpoint:
    checkpoint = model if isinstance(model, Checkpoint) else (load_for_keys if for_keys else load)(model)
    scaled = _scaled(lora, lora_scaled)
    return _with_adapters(checkpoint, scaled, None) if scaled else checkpoint


def as_adapter(adapter: Location | Checkpoint) -> Checkpoint:
    """Of a folder that holds a model too, the adapter."""
    if isinstance(adapter, Checkpoint):
        return adapter
    with _reading(adapter):
        path = _located(adapter, adapter=True)
        return architectures.read(adapter_files.weights_in(path) or path)


@contextmanager
def _reading(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot read {error.filename or path}: {error.strerror or error}. Check the path.") from None


def _located(location: Location, *, adapter: bool = False) -> Path:
    on_hub = isinstance(location, str) and location.startswith(hub.PREFIX)
    return hub.fetch(str(location), adapter=adapter) if on_hub else Path(location)


def _read(location: Location) -> Checkpoint:
    return architectures.read(_located(location))


def _scaled(*arguments: Any) -> list[Scaled]:
    """Each adapter with its scale, from any of the forms of `Adapters`."""
    found = []
    for given in filter(None, arguments):
        if isinstance(given, str | os.PathLike):
            found.append((given, 1.0))
        elif isinstance(given, Mapping):
            found += _scaled(*given.items())
        elif not isinstance(given, Sequence):
            raise UsageError(f"{given!r:.40} is no adapter. Give a path, or a pair of a path and a scale.")
        elif len(given) == 2 and isinstance(given[1], Real):
            if not math.isfinite(given[1]):
                raise UsageError(f"an adapter's scale cannot be {given[1]}. Give a number, such as 0.5.")
            found.append((given[0], float(given[1])))
        else:
            found += _scaled(*given)
    return found


def _with_adapters(base: Checkpoint, scaled: Sequence[Scaled], tokenizer: Location | None) -> Checkpoint:
    from . import adapters  # which `inspect` mostly does without

    with _reading(scaled[0][0]):
        opened = [(as_adapter(location), scale) for location, scale in scaled]
        checkpoint = adapters.merged(base, opened, tokenizers=tokenizer is None)
        if tokenizer is None:
            return checkpoint
        checkpoint = replace(_with_tokenizer_of(checkpoint, _read(tokenizer)), tokenizer_fault=None)
    return checkpoint.noting(*checkpoint.require_vocabulary().notes)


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
            stops=vocabulary.stops or tuple(index for index in own.end_ids if index != vocabulary.eos),
            suppressed=vocabulary.suppressed or own.suppressed,
        ).with_templates(vocabulary.templates or own.templates)
    return replace(checkpoint, vocabulary=vocabulary, files=(*checkpoint.files, *source.files))
