"""Whether today's llama.cpp would load a GGUF and chat with it, and how to mend it if not."""

from collections.abc import Iterator
from typing import Any

from ..checkpoint import Checkpoint
from ..errors import Error
from ..formats import adapter_files
from ..formats.gguf import faults
from ..formats.gguf.faults import Fault
from ..formats.gguf.read import OLDEST_PROGRAM
from ..translation import canonical_if_sound, family_of, ollama
from ..translation import gguf as translation
from ..translation.gguf_faults import key_faults, wrong_counts


def _faults(stored: Checkpoint, ours: Checkpoint, *, in_template: bool = True) -> Iterator[Fault]:
    if OLDEST_PROGRAM in stored.programs:
        yield Fault("it is GGUF version 1", ())
    if family_of(ours):
        stored, causes, towers = ollama.as_upstream(stored)
        if causes:
            flags = ("--no-mmproj",) if towers else ()
            yield Fault(f"it is in Ollama's form: {'; '.join(causes)}", flags)
        yield from key_faults(stored)
    elif translation.family_of(stored) and (fault := wrong_counts(stored)) and _contradicts(stored):
        yield fault
    if stored.vocabulary or family_of(ours):
        yield from faults.tokenizer_faults(stored)
    if stored.vocabulary and in_template:
        yield from faults.template_faults(stored.vocabulary)
    yield from faults.file_type_faults(stored)


def _contradicts(stored: Checkpoint) -> bool:
    try:
        translation.whole_config(stored)
    except Error:
        return True
    return False


def _is_model_gguf(stored: Checkpoint) -> bool:
    return stored.format == "gguf" and bool(stored.tensors) and not adapter_files.is_adapter(stored)


def refusal(stored: Checkpoint, ours: Checkpoint) -> str | None:
    """The first cause for which it would not load. A template is never one, and is slow to try."""
    found = _faults(stored, ours, in_template=False) if _is_model_gguf(stored) else ()
    return next((fault.cause for fault in found if fault.fatal), None)


def verdict(stored: Checkpoint) -> dict[str, Any] | None:
    """`loads` is None where ggmlkit finds no cause against it, but does not know the architecture's
    keys.
    """
    if not _is_model_gguf(stored):
        return None
    ours = canonical_if_sound(stored)
    family = family_of(ours)
    found = list(_faults(stored, ours))
    loads = family.gguf.in_llama_cpp if family else None
    if any(fault.fatal for fault in found):
        loads = False
    entries = [
        {"cause": fault.cause, "fatal": fault.fatal, "mend": fault.command(stored)}
        for fault in found
    ]
    return {"loads": loads, "faults": entries}
