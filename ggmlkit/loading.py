"""`load`: from a path or a hub name to a checked checkpoint with its tokenizer."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from . import translation
from .arguments import checked, texts
from .checkpoint import Checkpoint, Vocabulary, readings
from .errors import DamagedError, Error, UsageError
from .formats import adapter_files, hub
from .formats.vocabularies.finding import find_near, fitted
from .translation.mmproj import require_mmproj
from .translation.projector import SETTING_PREFIX

Location = str | os.PathLike[str]
Scaled = tuple[Location, float]
Adapters = Location | Scaled | Sequence[Location | Scaled] | Mapping[Location, float] | None


@checked
def load(
    path: Location,
    *,
    tokenizer: Location | None = None,
    config: Mapping[str, Any] | None = None,
    canonical: bool | None = None,
    ignore_keys: str | Sequence[str] = (),
    reading: str | Sequence[str] = (),
    lora: Adapters = (),
    lora_scaled: Adapters = (),
    mmproj: Location | None = None,
) -> Checkpoint:
    """Open a model, and leave its weights in their files.

    `path` is a file, a folder, any piece of a split model, or `hf:OWNER/NAME[@REVISION][/FILE]`.
    `tokenizer` replaces the vocabulary, and `config` overrides values such as `norm_eps`.
    A known family gets ggmlkit's tensor names and config keys. With `canonical=False` it keeps the
    file's own, and with `canonical=True` a model that cannot have ggmlkit's is refused.
    `ignore_keys` names unknown keys of its config that are to be passed over.
    `reading` chooses how an ambiguous file is read.
    `lora` and `lora_scaled` are adapters to merge in: each a path, or a path and a scale.
    `mmproj` is the file with a GGUF's vision tower.
    """
    chosen = readings.validated(texts("reading", reading))
    adapters = _scaled(lora, lora_scaled)
    if adapters:
        base = load(path, config=config, ignore_keys=ignore_keys, reading=chosen, mmproj=mmproj)
        return _with_adapters(base, adapters, tokenizer)
    with _reading(path):
        stored = replace(
            _read(path), ignored_keys=texts("ignore_keys", ignore_keys), readings=chosen
        )
        stored = _configured(stored, config or {})
        if canonical is not None and not canonical:
            return _own_view(stored, _with_tokenizer(_translated_if_sound(stored), tokenizer))
        model = _canonical(stored, tokenizer)
    if mmproj is not None or model.vision_overrides:
        model = with_mmproj(model, mmproj)
    return translation.require_canonical(model, "translate")[1] if canonical else model


def _configured(stored: Checkpoint, config: Mapping[str, Any]) -> Checkpoint:
    of_tower = [key for key in config if str(key).startswith(SETTING_PREFIX)]
    own = {key: value for key, value in config.items() if key not in of_tower}
    vision = {key.removeprefix(SETTING_PREFIX): config[key] for key in of_tower}
    return replace(translation.overridden(stored, own) if own else stored, vision_overrides=vision)


def with_mmproj(model: Checkpoint, location: Location | None) -> Checkpoint:
    """The model with that file's tower, or else its own, which must fit it."""
    _, model = translation.require_canonical(model, "show pictures to")
    if location is not None:
        with _reading(location):
            stored = require_mmproj(_read(location))
        model = replace(model, mmproj=stored, files=(*model.files, *stored.files), reread=None)
    if not (translation.runs(model) and translation.projector_of(model)):
        raise UsageError(f"{model.name} has no vision tower. A GGUF's is given with --mmproj.")
    return model


def _canonical(stored: Checkpoint, tokenizer: Location | None) -> Checkpoint:
    def reread(reading: str) -> Checkpoint:
        return _canonical(replace(stored, readings=(*stored.readings, reading)), tokenizer)

    model = _with_tokenizer(translation.translated(stored), tokenizer)
    return replace(model, reread=reread) if model.doubts else model


def _with_tokenizer(model: Checkpoint, tokenizer: Location | None) -> Checkpoint:
    return _with_own_tokenizer(model) if tokenizer is None else _with_tokenizer_of(model, tokenizer)


def _translated_if_sound(stored: Checkpoint) -> Checkpoint:
    try:
        return translation.translated(stored)
    except DamagedError:
        return stored


def _own_view(stored: Checkpoint, model: Checkpoint) -> Checkpoint:
    """The file's own names, with the tokenizer that was found for the model."""
    stored = model.origin.stored if model.origin else replace(stored, vocabulary=model.vocabulary)
    return replace(stored, files=model.files, tokenizer_fault=model.tokenizer_fault)


def load_for_keys(path: Location, **options: Any) -> Checkpoint:
    """`load`, to see or mend a GGUF's keys, even if they contradict its tensors."""
    try:
        return load(path, **options)
    except DamagedError:
        if any(options.values()):
            raise
        stored = _read(path)
        if stored.format != "gguf":
            raise
        return stored


@checked
def as_checkpoint(
    model: Location | Checkpoint,
    lora: Adapters = (),
    lora_scaled: Adapters = (),
    *,
    for_keys: bool = False,
) -> Checkpoint:
    if isinstance(model, Checkpoint):
        checkpoint = model
    else:
        checkpoint = load_for_keys(model) if for_keys else load(model)
    scaled = _scaled(lora, lora_scaled)
    return _with_adapters(checkpoint, scaled, None) if scaled else checkpoint


def load_whole(location: Location, base: Location | None) -> tuple[Checkpoint, str | None]:
    """A model; or else an adapter on that base or on its own, and where the base is."""
    from .adapters import base_location

    model = load(location) if base is None else as_adapter(location)
    if not adapter_files.is_adapter(model):
        if base is not None:
            raise UsageError(f"{location} is no adapter, so it has no base. Leave out --base.")
        return model, None
    found = str(base or base_location(model) or "")
    if base is None and not (found.startswith(hub.PREFIX) or (found and Path(found).exists())):
        named = f", {found}, is not here" if found else " is not named in it"
        raise Error(f"{location} is an adapter, and its base{named}. Give that with --base.")
    return load(found, lora=location), found


def as_adapter(adapter: Location | Checkpoint) -> Checkpoint:
    """Of a folder that holds a model too, the adapter."""
    if isinstance(adapter, Checkpoint):
        return adapter
    with _reading(adapter):
        path = _located(adapter, adapter=True)
        return translation.read(adapter_files.weights_in(path) or path)


@contextmanager
def _reading(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot read {error.filename or path}: {error.strerror or error}. Check the path."
        ) from None


def _located(location: Location, *, adapter: bool = False) -> Path:
    on_hub = isinstance(location, str) and location.startswith(hub.PREFIX)
    return hub.fetch(str(location), adapter=adapter) if on_hub else Path(location)


def _read(location: Location) -> Checkpoint:
    return translation.read(_located(location))


def _scaled(*arguments: Any) -> list[Scaled]:
    """Each adapter with its scale, from any of the forms of `Adapters`."""
    found = []
    for given in filter(None, arguments):
        if isinstance(given, str | os.PathLike):
            found.append((given, 1.0))
        elif isinstance(given, Mapping):
            found += _scaled(*given.items())
        elif not isinstance(given, Sequence):
            raise UsageError(
                f"{given!r:.40} is no adapter. Give a path, or a pair of a path and a scale."
            )
        elif len(given) == 2 and isinstance(given[1], Real):
            if not math.isfinite(given[1]):
                raise UsageError(
                    f"an adapter's scale cannot be {given[1]}. Give a number, such as 0.5."
                )
            found.append((given[0], float(given[1])))
        else:
            found += _scaled(*given)
    return found


def _with_adapters(
    base: Checkpoint, scaled: Sequence[Scaled], tokenizer: Location | None
) -> Checkpoint:
    from . import adapters  # which `inspect` mostly does without

    def reread(reading: str) -> Checkpoint:
        if base.reread and reading in base.doubts:
            return _with_adapters(base.reread(reading), scaled, tokenizer)
        return _with_adapters(replace(base, readings=(*base.readings, reading)), scaled, tokenizer)

    with _reading(scaled[0][0]):
        opened = [(as_adapter(location), scale) for location, scale in scaled]
        model = adapters.merged(base, opened, tokenizers=tokenizer is None)
        if tokenizer is not None:
            model = _with_tokenizer_of(model, tokenizer)
    return replace(model, reread=reread) if model.doubts else model


def _with_own_tokenizer(model: Checkpoint) -> Checkpoint:
    """An unusable tokenizer is an error only to whoever needs one, so the cause is kept."""
    try:
        if model.vocabulary is not None and not model.canonical:
            return model.noting(*model.vocabulary.notes)
        if model.vocabulary is not None:
            return translation.with_vocabulary(model, model.vocabulary)
        needs = translation.tokenizer_needs(model)
        found = find_near(model.files[0], needs) if needs.rows else None
        if found is None:
            return model
        return replace(
            translation.with_vocabulary(model, found), files=(*model.files, *found.files)
        )
    except Error as error:
        return replace(model, vocabulary=None, tokenizer_fault=str(error)).noting(str(error))


def _vocabulary_of(location: Location) -> tuple[Vocabulary, tuple[Path, ...]]:
    """That of a tokenizer's file or of another model, and the files that were read."""
    source = _read(location)
    if source.vocabulary is None or source.vocabulary.kind == "other":
        # Its family may know where to look, or how to make a tokenizer of a list.
        source = _with_own_tokenizer(_translated_if_sound(source))
    return replace(source.require_vocabulary(), origin=source.name), source.files


def _with_tokenizer_of(model: Checkpoint, location: Location) -> Checkpoint:
    vocabulary, files = _vocabulary_of(location)
    vocabulary = fitted(vocabulary, translation.tokenizer_needs(model))
    own = model.vocabulary
    if own and own.tokens == vocabulary.tokens:  # the same tokens keep their uses
        own_stops = tuple(index for index in own.end_ids if index != vocabulary.eos)
        vocabulary = replace(
            vocabulary,
            stops=vocabulary.stops or own_stops,
            suppressed=vocabulary.suppressed or own.suppressed,
        )
        vocabulary = vocabulary.with_templates(vocabulary.templates or own.templates)
    return replace(translation.with_vocabulary(model, vocabulary), files=(*model.files, *files))
