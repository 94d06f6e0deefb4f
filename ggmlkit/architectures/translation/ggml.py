"""The files of ggml's example programs: a header of fields, a bare list of tokens, and tensors of one type."""

import struct
from dataclasses import replace
from functools import partial

from ...errors import DamagedError, UnsupportedError
from ...formats.legacy import Header
from ...formats.legacy.records import CONTAINERS, counted, versioned_file_type, versioned_types, write_record
from ...formats.vocabularies import byte_list, piece_list
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...registry import Checkpoint, assumed
from ...registry.names import EMBEDDING, OUTPUT
from ...registry.vocabulary import unspell
from ..base import Architecture, GgmlFile, Values
from ..base.families import Family, families
from . import tables


def headers() -> list[Header]:
    return [header for family in families().values() if family.ggml for header in family.ggml.headers]


def family_of(listed: Checkpoint) -> Family | None:
    family = families().get(listed.architecture or "")
    return family if family and family.ggml else None


def _names(config: Architecture, layout: GgmlFile) -> dict[str, str]:
    return {name: layout.name(row.hf) for name, row in config.table.items() if row.hf}


def _config(family: Family, header: Values) -> Architecture:
    return family(**{name: family.settings[name].from_number(value) for name, value in header.items()})


def read(family: Family, listed: Checkpoint) -> Checkpoint:
    assert family.ggml
    layout = family.ggml
    config = _config(family, dict(listed.metadata)).changed(**listed.overrides)
    tensors = tables.renamed(listed.tensors, {theirs: ours for ours, theirs in _names(config, layout).items()})
    if causes := config.extra_tensors(tensors):
        return tables.refused(listed, config, causes)
    if mismatch := config.mismatch(tensors, as_hf=layout.as_hf):
        raise DamagedError(f"{listed.name} does not match its own header: {mismatch}. Download it again.")
    if family.stored_output.get("ggml") == "always" and OUTPUT not in tensors:
        raise DamagedError(f"{listed.name} is cut short: it lacks {_names(config, layout)[OUTPUT]}. Download it again.")
    if OUTPUT in tensors and EMBEDDING in tensors and tensors[OUTPUT].same_bytes(tensors[EMBEDDING]):
        del tensors[OUTPUT]  # a tied model, stored twice
    if listed.vocabulary and listed.vocabulary.kind == "other":
        entries = [unspell(token) for token in listed.vocabulary.tokens]
        listed = replace(listed, vocabulary=byte_list.restore(entries, "the file", as_latin1=layout.latin1_tokens))
    guessed = [name for name, setting in family.settings.items() if setting.noted and name not in listed.metadata]
    notes = [assumed(name, getattr(config, name), "the header does not store it") for name in guessed]
    return tables.translated(listed, config, tables.viewed(config, tensors) if layout.as_hf else tensors, notes)


def _tokens(config: Architecture, checkpoint: Checkpoint, layout: GgmlFile, request: Request) -> bytes:
    size = config.as_config()["vocab_size"]
    if checkpoint.vocabulary:
        entries = byte_list.stored_entries(checkpoint.vocabulary, request, as_latin1=layout.latin1_tokens)
    else:
        entries = piece_list.legacy_entries(piece_list.placeholder(size, request))
    if len(entries) != size:
        raise UnsupportedError(f"the tokenizer has {len(entries):,} tokens and the model {size:,}. Give its own.")
    return (struct.pack("<i", size) if layout.headers[0].counted else b"") + b"".join(map(counted, entries))


def _write(family: Family, layout: GgmlFile, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    config, header, tensors = family.of(checkpoint), layout.headers[0], checkpoint.tensors
    values = {name: getattr(config, name) or 0 for name in header.fields}
    tables.compare(config, _config(family, values), request, "Choose gguf or hf" if family.names.gguf else "Choose hf")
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
        output=family.stored_output.get("ggml", "optional"),
    )
    return replace(plain, arrange=partial(tables.as_hf, family)) if family.ggml.as_hf else plain
