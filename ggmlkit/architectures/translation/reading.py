"""From a file's own terms to ggmlkit's, whatever the format."""

from dataclasses import replace
from pathlib import Path

from ... import formats
from ...errors import DamagedError, Error, UnsupportedError
from ...formats.vocabularies.finding import Needs, fitted
from ...formats.vocabularies.tokenizer_json import with_own_merges
from ...registry import Checkpoint, File
from .. import native
from ..base.families import Family, families
from . import ggml, gguf, gguf_faults, hf

_TRANSLATORS = {"gguf": gguf, "hf": hf, "ggml": ggml}


def read_as_listed(path: Path) -> Checkpoint:
    return native.recognised(formats.read(path, [*native.HEADERS, *ggml.headers(), native.REPLIT]))


def read(path: Path) -> Checkpoint:
    """What `load` gives: the models of the first release in our terms, and all others in their file's."""
    listed = read_as_listed(path)
    if listed.canonical:
        return _checked(listed)
    family = _translatable(listed)
    if family is None or not family.loads_canonical(listed):
        return listed
    found = _translated(family, listed)
    if found.unsupported or family.loads_canonical(listed, found):
        return found
    return replace(listed, architecture=family.names.in_gguf, config=found.config)


def _translatable(listed: Checkpoint) -> Family | None:
    if listed.canonical or listed.unsupported or not listed.tensors or listed.format not in _TRANSLATORS:
        return None
    family: Family | None = _TRANSLATORS[listed.format].family_of(listed)
    return family


def _translated(family: Family, listed: Checkpoint) -> Checkpoint:
    try:
        return _checked(_TRANSLATORS[listed.format].read(family, listed))
    except DamagedError:
        if listed.format == "gguf" and not listed.overrides and (fault := gguf_faults.wrong_counts(listed)):
            raise DamagedError(
                f"{listed.name} is damaged, and llama.cpp does not load it: {fault.cause}. "
                f"Download it again, or mend it with: {fault.command(listed)}"
            ) from None
        raise


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    """Extra tensors make another kind of model, which can be listed. Missing or misshapen ones are damage."""
    if (family := family_of(checkpoint)) is None:
        return checkpoint
    config = family.of(checkpoint)
    if extra := config.extra_tensors(checkpoint.tensors):
        return replace(checkpoint, unsupported=tuple(extra))
    if fault := config.fault(checkpoint.tensors):
        size = File.open(checkpoint.files[0]).size
        raise DamagedError(
            f"{checkpoint.name} ({size:,} bytes) is not a whole {checkpoint.architecture} model: {fault}. "
            "Download it again."
        )
    return checkpoint


def family_of(checkpoint: Checkpoint) -> Family | None:
    """The family of a canonical checkpoint, if ggmlkit understands every part of it."""
    understood = checkpoint.canonical and checkpoint.tensors and not checkpoint.unsupported
    return families().get(checkpoint.architecture or "") if understood else None


def canonical(checkpoint: Checkpoint) -> Checkpoint:
    """In our terms if a family computes it. Otherwise as it is, with what stands in the way in `unsupported`."""
    if (family := _translatable(checkpoint)) is None:
        return checkpoint
    found = _translated(family, checkpoint)
    if found.unsupported or found.vocabulary is None:
        return found
    try:
        vocabulary = fitted(found.vocabulary, tokenizer_needs(found))
    except Error as error:
        return replace(found, vocabulary=None, tokenizer_fault=str(error)).noting(str(error))
    vocabulary = with_own_merges(vocabulary) if family.merged_pieces else vocabulary
    return replace(found, vocabulary=vocabulary, notes=tuple(dict.fromkeys((*found.notes, *vocabulary.notes))))


def canonical_if_sound(checkpoint: Checkpoint) -> Checkpoint:
    """The same, for whoever can also do without: damage becomes a note."""
    try:
        return canonical(checkpoint)
    except DamagedError as error:
        return checkpoint.noting(str(error))


def require_canonical(checkpoint: Checkpoint, action: str) -> tuple[Family, Checkpoint]:
    found = canonical(checkpoint)
    found.require_supported(action)
    if not found.tensors:
        raise UnsupportedError(f"{found.name} holds no weights. Give the model, and a tokenizer with --tokenizer.")
    if family := family_of(found):
        return family, found
    what = f"has the architecture {found.architecture}" if found.architecture else "is no model that ggmlkit recognises"
    copies = [name for name, target in formats.TARGETS.items() if found.format in target.copies_from]
    copying = f", and written as {' or '.join(copies)} in another type or with other shards" if copies else ""
    raise UnsupportedError(
        f"cannot {action} {found.name}: it {what}, and ggmlkit knows {', '.join(families())}. "
        f"It can still be inspected and compared{copying}."
    )


def tokenizer_needs(checkpoint: Checkpoint) -> Needs:
    family, rows = families().get(checkpoint.architecture or ""), checkpoint.config.get("vocab_size")
    needs = Needs(checkpoint.name, rows if type(rows) is int else None)
    if family is None:
        return needs
    return needs._replace(implied_specials=family.implied_specials, tokenizer_folder=family.tokenizer_folder)


def is_buffer(listed: Checkpoint, name: str) -> bool:
    """Whether a file's tensor is a mask or the like, which its family does not use."""
    family = _translatable(listed)
    return family is not None and hf.is_buffer(family, name)
