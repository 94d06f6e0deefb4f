"""From a file's own terms to ggmlkit's, whatever the format."""

from dataclasses import replace
from pathlib import Path

from .. import formats
from ..checkpoint import Checkpoint, File, Vocabulary
from ..checkpoint.checkpoint import Origin
from ..errors import DamagedError, Error, UnsupportedError
from ..formats.vocabularies.finding import Needs, fitted
from ..formats.vocabularies.side_files import EOS_NOTE
from ..formats.vocabularies.tokenizer_json import with_own_merges
from ..graph import Graph
from ..models import Family, families
from ..models.speech.whisper import Whisper
from ..nn import Transformer
from ..nn.embedder import Embedder
from ..nn.heads import Head
from . import ggml, gguf, gguf_faults, hf, native

_TRANSLATORS = {"gguf": gguf, "hf": hf, "ggml": ggml}


def read(path: Path) -> Checkpoint:
    """A file or a folder in its own terms."""
    return formats.read(path, [*native.HEADERS, *ggml.headers(), native.REPLIT])


def _family_in_tables(stored: Checkpoint) -> Family | None:
    if stored.canonical or stored.format not in _TRANSLATORS:
        return None
    family: Family | None = _TRANSLATORS[stored.format].family_of(stored)
    return family


def _by_tables(family: Family, stored: Checkpoint) -> Checkpoint:
    try:
        model = _checked(_TRANSLATORS[stored.format].read(family, stored))
    except DamagedError:
        is_plain_gguf = stored.format == "gguf" and not stored.overrides
        fault = gguf_faults.wrong_counts(stored) if is_plain_gguf else None
        if fault is None:
            raise
        raise DamagedError(
            f"{stored.name} is damaged, and llama.cpp does not load it: {fault.cause}. "
            f"Take a sound copy, or mend it with: {fault.command(stored)}"
        ) from None
    if not model.canonical:
        return model
    return replace(
        model, origin=Origin(stored, model.tensors, model.config, model.vocabulary, model.metadata)
    )


def _checked(model: Checkpoint) -> Checkpoint:
    """Extra tensors make another kind of model. Missing or misshapen ones are damage."""
    family = family_of(model)
    if family is None:
        return model
    table = family.of(model).table
    extras = table.extras(model.tensors)
    if extras:
        return replace(model, unsupported=(extras,))
    fault = table.fault(model.tensors)
    if fault:
        size = File.open(model.files[0]).size
        raise DamagedError(
            f"{model.name} ({size:,} bytes) is not a whole {model.architecture} model: {fault}. "
            "Take a sound copy."
        )
    return model


def translated(stored: Checkpoint) -> Checkpoint:
    """In our terms if a family computes it. If one nearly does, `unsupported` says why not."""
    if stored.canonical or stored.unsupported or not stored.tensors:
        return stored
    family = _family_in_tables(stored)
    if family:
        return _by_tables(family, stored)
    return _checked(native.translated(stored))


def with_vocabulary(model: Checkpoint, vocabulary: Vocabulary) -> Checkpoint:
    """The model with that vocabulary, fitted to its rows and run as its family runs it."""
    is_own = vocabulary is model.vocabulary
    vocabulary = fitted(vocabulary, tokenizer_needs(model))
    family = family_of(model)
    as_run = vocabulary
    if family and family.tokenizer.merged_pieces:
        as_run = with_own_merges(vocabulary)
    notes = vocabulary.notes
    if family and issubclass(family, Embedder):  # which has no prompts to continue
        notes = tuple(note for note in notes if note != EOS_NOTE)
    origin = model.origin
    if origin:
        stored = origin.stored
        if not is_own:
            stored = stored.replace(vocabulary=vocabulary).noting(*notes)
        origin = origin._replace(stored=stored, vocabulary=as_run)
    return replace(model.replace(vocabulary=as_run), origin=origin).noting(*notes)


def canonical(checkpoint: Checkpoint) -> Checkpoint:
    """`translated`, for a checkpoint that has its tokenizer.

    `load` has done this, unless told not to.
    """
    model = translated(checkpoint)
    if checkpoint.canonical or not model.canonical or model.vocabulary is None:
        return model
    try:
        return with_vocabulary(model, model.vocabulary)
    except Error as error:
        return replace(model, vocabulary=None, tokenizer_fault=str(error)).noting(str(error))


def canonical_if_sound(checkpoint: Checkpoint) -> Checkpoint:
    """The same, for whoever can also do without: damage becomes a note."""
    try:
        return canonical(checkpoint)
    except DamagedError as error:
        return checkpoint.noting(str(error))


def family_of(checkpoint: Checkpoint) -> Family | None:
    """The family of a canonical checkpoint, if ggmlkit understands every part of it."""
    understood = checkpoint.canonical and checkpoint.tensors and not checkpoint.unsupported
    return families().get(checkpoint.architecture or "") if understood else None


def require_canonical(checkpoint: Checkpoint, action: str) -> tuple[Family, Checkpoint]:
    model = canonical(checkpoint)
    model.require_supported(action)
    if not model.tensors:
        raise UnsupportedError(
            f"{model.name} holds no weights. Give the model, and a tokenizer with --tokenizer."
        )
    family = family_of(model)
    if family:
        return family, model
    what = "is no model that ggmlkit recognises"
    if model.architecture:
        what = f"has the architecture {model.architecture}"
    copies = [
        name for name, target in formats.TARGETS.items() if model.format in target.copies_from
    ]
    copying = ""
    if copies:
        copying = f", and written as {' or '.join(copies)} in another type or with other shards"
    raise UnsupportedError(
        f"cannot {action} {model.name}: it {what}, and ggmlkit knows {', '.join(families())}. "
        f"It can still be inspected and compared{copying}."
    )


def runs(checkpoint: Checkpoint) -> bool:
    """Whether ggmlkit can run a canonical checkpoint."""
    family = family_of(checkpoint)
    return family is not None and issubclass(family, Transformer)


def embedder_of(checkpoint: Checkpoint) -> Embedder | None:
    """The config of a canonical checkpoint that is an embedder or a reranker."""
    family = family_of(checkpoint)
    return family.of(checkpoint) if family and issubclass(family, Embedder) else None


def _runnable(checkpoint: Checkpoint) -> tuple[Transformer, Checkpoint]:
    family, model = require_canonical(checkpoint, "run")
    if not issubclass(family, Transformer):
        assert family is Whisper, "any other family runs"
        raise UnsupportedError(
            f"{model.name} is Whisper, a speech model, and eval runs language models. Run it with "
            "whisper.cpp's whisper-cli; `ggmlkit convert --to ggml` writes the file that it "
            "needs."
        )
    return family.validated(model, "run"), model


def build_graph(checkpoint: Checkpoint) -> Graph:
    config, model = _runnable(checkpoint)
    return config.graph(model.tensors)


def head_of(checkpoint: Checkpoint) -> Head:
    return _runnable(checkpoint)[0].head()


def tokenizer_needs(checkpoint: Checkpoint) -> Needs:
    rows = checkpoint.config.get("vocab_size")
    needs = Needs(checkpoint.name, rows if type(rows) is int else None)
    family = families().get(checkpoint.architecture or "")
    if family is None:
        return needs
    rules = family.tokenizer
    return needs._replace(
        implied_specials=rules.implied_specials, tokenizer_folder=rules.own_folder
    )


def is_buffer(stored: Checkpoint, name: str) -> bool:
    """Whether a file's tensor is a mask or the like, which its family does not use."""
    family = _family_in_tables(stored)
    return family is not None and hf.is_buffer(family, name)
