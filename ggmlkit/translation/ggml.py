"""The files of ggml's example programs: a header of fields, a bare list of tokens, and tensors of
one type.
"""

import struct
from dataclasses import replace
from functools import partial

from ..checkpoint import Checkpoint, assumed
from ..checkpoint.names import EMBEDDING, OUTPUT
from ..checkpoint.vocabulary import unspell
from ..errors import DamagedError, UnsupportedError
from ..formats.legacy import Header
from ..formats.legacy.records import (
    CONTAINERS,
    counted,
    versioned_file_type,
    versioned_types,
    write_record,
)
from ..formats.vocabularies import byte_list, piece_list
from ..formats.writing.output import OutputFile
from ..formats.writing.target import Request, Target
from ..models import Family, families
from ..nn import Architecture, GgmlFile, Values
from .config import refuse_losses
from .outcome import accepted, refused
from .tensors import as_hf, renamed, viewed


def headers() -> list[Header]:
    return [
        header for family in families().values() if family.ggml for header in family.ggml.headers
    ]


def family_of(stored: Checkpoint) -> Family | None:
    family = families().get(stored.architecture or "")
    return family if family and family.ggml else None


def _names(config: Architecture, layout: GgmlFile) -> dict[str, str]:
    return {name: layout.name(row.hf) for name, row in config.table.items() if row.hf}


def _config(family: Family, header: Values) -> Architecture:
    return family(
        **{name: family.settings[name].from_number(value) for name, value in header.items()}
    )


def read(family: Family, stored: Checkpoint) -> Checkpoint:
    assert family.ggml
    layout = family.ggml
    config = _config(family, dict(stored.metadata)).changed(**stored.overrides)
    names = _names(config, layout)
    tensors = renamed(stored.tensors, {theirs: ours for ours, theirs in names.items()})
    extras = config.table.extras(tensors)
    if extras:
        return refused(stored, extras)
    mismatch = config.table.mismatch(tensors, as_hf=layout.as_hf)
    if mismatch:
        raise DamagedError(
            f"{stored.name} does not match its own header: {mismatch}. Take a sound copy."
        )
    if layout.output == "always" and OUTPUT not in tensors:
        raise DamagedError(
            f"{stored.name} is cut short: it lacks {names[OUTPUT]}. Download it again."
        )
    if (
        OUTPUT in tensors
        and EMBEDDING in tensors
        and tensors[OUTPUT].same_bytes(tensors[EMBEDDING])
    ):
        del tensors[OUTPUT]  # a tied model, stored twice
    if layout.as_hf:
        tensors = viewed(config, tensors)
    if stored.vocabulary and stored.vocabulary.kind == "other":
        entries = [unspell(token) for token in stored.vocabulary.tokens]
        vocabulary = byte_list.restore(entries, "the file", as_latin1=layout.latin1_tokens)
        stored = replace(stored, vocabulary=vocabulary)
    noted = [name for name, setting in family.settings.items() if setting.noted]
    guessed = [name for name in noted if name not in stored.metadata]
    notes = [
        assumed(name, getattr(config, name), "the header does not store it") for name in guessed
    ]
    return accepted(stored, config, tensors, notes)


def _tokens(
    config: Architecture, checkpoint: Checkpoint, layout: GgmlFile, request: Request
) -> bytes:
    size = config.as_config()["vocab_size"]
    if checkpoint.vocabulary:
        entries = byte_list.stored_entries(
            checkpoint.vocabulary, request, as_latin1=layout.latin1_tokens
        )
    else:
        entries = piece_list.legacy_entries(piece_list.placeholder(size, request))
    if len(entries) != size:
        raise UnsupportedError(
            f"the tokenizer has {len(entries):,} tokens and the model {size:,}. Give its own."
        )
    count = struct.pack("<i", size) if layout.headers[0].counted else b""
    return count + b"".join(map(counted, entries))


def _write(
    family: Family, layout: GgmlFile, checkpoint: Checkpoint, request: Request
) -> list[OutputFile]:
    config = family.of(checkpoint)
    header = layout.headers[0]
    tensors = checkpoint.tensors
    values = {name: getattr(config, name) or 0 for name in header.fields}
    remedy = "Choose gguf or hf" if family.gguf.is_possible else "Choose hf"
    refuse_losses(config, _config(family, values), request, remedy)
    file_type = versioned_file_type(tensors[EMBEDDING].storage, request)
    out = OutputFile(request.path, CONTAINERS["ggml"].prefix, header.pack(values, file_type))
    out.add(_tokens(config, checkpoint, layout, request))
    for ours, theirs in _names(config, layout).items():
        if ours in tensors:
            write_record(out, theirs, tensors[ours])
    return [out]


def target(family: Family) -> Target | None:
    if family.ggml is None:
        return None
    plain = Target(
        partial(_write, family, family.ggml),
        lambda checkpoint, request: versioned_types(request),
        options=frozenset({"quantisation_version"}),
        one_type=True,
        output=family.ggml.output,
    )
    return replace(plain, arrange=partial(as_hf, family)) if family.ggml.as_hf else plain
