"""Whether today's llama.cpp would load a GGUF and chat with it, and how to mend it if not."""

from collections.abc import Iterator
from typing import Any

from ..architectures import canonical_if_sound, family_of
from ..architectures.translation import gguf as translation
from ..architectures.translation.gguf_faults import key_faults, wrong_counts
from ..errors import Error
from ..formats import adapter_files
from ..formats.gguf import faults
from ..formats.gguf.faults import Fault
from ..formats.gguf.read import OLDEST_PROGRAM
from ..registry import Checkpoint


def _faults(listed: Checkpoint, ours: Checkpoint) -> Iterator[Fault]:
    if OLDEST_PROGRAM in listed.programs:
        yield Fault("it is GGUF version 1", ())
    if family_of(ours):
        yield from key_faults(listed)
    elif translation.family_of(listed) and (fault := wrong_counts(listed)) and _contradicts(listed):
        yield fault
    if listed.vocabulary or family_of(ours):
        yield from faults.tokenizer_faults(listed)
    if listed.vocabulary:
        yield from faults.template_faults(listed.vocabulary)
    yield from faults.file_type_faults(listed)


def _contradicts(listed: Checkpoint) -> bool:
    try:
        translation.whole_config(listed)
    except Error:
        return True
    return False


def verdict(listed: Checkpoint) -> dict[str, Any] | None:
    """`loads` is None where ggmlkit finds no cause against it, but does not know the architecture's keys."""
    if listed.format != "gguf" or not listed.tensors or adapter_files.is_adapter(listed):
        return None
    ours = canonical_if_sound(listed)
    family, found = family_of(ours), list(_faults(listed, ours))
    loads = family.names.llama_cpp if family else None
    if any(fault.fatal for fault in found):
        loads = False
    entries = [{"cause": fault.cause, "fatal": fault.fatal, "mend": fault.command(listed)} for fault in found]
    return {"loads": loads, "faults": entries}
