"""All that comes before the tensors.

Many headers share the magic `lmgg`, so each is tried until one fits.
"""

import re
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...checkpoint import Checkpoint, File, Tensor, TokenType, Vocabulary
from ...checkpoint.vocabulary import spell
from ...errors import CutShortError, DamagedError
from ...quant import F32
from ..reading.cursor import MAX_TOKENS, Cursor
from .records import ERAS, Container, container_of, read_record_header, read_records

LONGEST_TOKEN = 4095


@dataclass(frozen=True)
class Header:
    """One program's layout: its fields, the file type, [mel filters], [the count of tokens], the
    tokens.
    """

    architecture: str | None
    fields: tuple[str, ...]
    tensor_names: str  # a pattern for their beginnings
    floats: tuple[str, ...] = ()  # the fields that are not integers
    mel_filters: bool = False  # with them, the special tokens are not stored
    counted: bool = False
    scored: bool = False
    dated_by_container: bool = (
        False  # else the thousands of the file type are the version of its blocks
    )
    first_tensor: str | None = None  # where it is known, the last token may be missing
    read: "Callable[[Preamble], Checkpoint] | None" = (
        None  # where listing the records is not enough
    )

    @property
    def layout(self) -> str:
        return "".join("f" if name in self.floats else "i" for name in self.fields) + "i"

    def pack(self, values: Mapping[str, Any], file_type: int) -> bytes:
        return struct.pack(f"<{self.layout}", *(values[name] for name in self.fields), file_type)


@dataclass(frozen=True)
class Preamble:
    file: File
    container: Container
    header: Header
    values: dict[str, Any]
    file_type: int
    entries: list[bytes]
    scores: list[float]
    mel_filters: Tensor | None
    end: int

    def tensors(self) -> dict[str, Tensor]:
        era = self.container.era if self.header.dated_by_container else ERAS[self.file_type // 1000]
        return read_records(self.file, self.end, era, self.container.alignment)


def as_stored(preamble: Preamble) -> Checkpoint:
    """The file in its own terms.

    Its tokens come without merges, so as they stand they can only be listed.
    """
    architecture = preamble.header.architecture
    container = preamble.container
    tokens = tuple(map(spell, preamble.entries))
    return Checkpoint(
        container.name,
        architecture,
        preamble.values if architecture else {},
        preamble.tensors(),
        Vocabulary(
            "other", tokens, (TokenType.NORMAL,) * len(tokens), add_bos=False, origin="the file"
        ),
        files=preamble.file.paths,
        description=container.description,
        metadata=preamble.values,
        canonical=False,
        programs=(f"ggml's {architecture} example of 2023",) if container.version is None else (),
    )


def read_preamble(file: File, headers: Sequence[Header]) -> Preamble:
    container = container_of(file)
    unnamed: list[Preamble] = []
    faults: list[DamagedError] = []
    for header in headers:
        try:
            preamble = _parse(file, container, header)
            cursor = Cursor(file, preamble.end, "the first tensor")
            if cursor.at_end or re.match(header.tensor_names, read_record_header(cursor)[0]):
                return preamble
            nameless = replace(header, architecture=None, read=None, dated_by_container=False)
            unnamed.append(replace(preamble, header=nameless))
        except DamagedError as fault:
            faults.append(fault)
    if unnamed:
        return unnamed[0]
    raise next((fault for fault in faults if isinstance(fault, CutShortError)), faults[0])


def _parse(file: File, container: Container, header: Header) -> Preamble:
    cursor = Cursor(file, len(container.prefix))
    *numbers, file_type = cursor.unpack(header.layout)
    values = dict(zip(header.fields, numbers))
    if (
        not (0 <= file_type < 3000 and file_type % 1000 <= 18)
        or min(values["vocab_size"], values["head_count"]) <= 0
    ):
        raise file.damaged("its header fits no known family of ggml models")
    count = values["vocab_size"]
    mel_filters = _read_mel_filters(cursor, values["mel_count"]) if header.mel_filters else None
    cursor.what = "the vocabulary"
    if header.counted:
        count = cursor.limited(cursor.integer("i"), count, "tokens")
        if count != values["vocab_size"] and not mel_filters:
            raise file.damaged("its header and its vocabulary disagree")
    score_bytes = 4 if header.scored or container.version else 0
    cursor.limited(count, MAX_TOKENS, "tokens")
    entries, scores = cursor.strings(max(0, count - 1), after=score_bytes, longest=LONGEST_TOKEN)
    # GPT4All counts a token that it does not store.
    if count and not _record_begins(cursor, header.first_tensor):
        last, score = cursor.strings(1, after=score_bytes, longest=LONGEST_TOKEN)
        entries = entries + last
        scores = scores + score
    floats = np.frombuffer(scores, "<f4").tolist()
    return Preamble(
        file, container, header, values, file_type, entries, floats, mel_filters, cursor.position
    )


def _read_mel_filters(cursor: Cursor, count: int) -> Tensor:
    shape = cursor.unpack("2i")
    if shape[0] != count:
        raise cursor.file.damaged("its header and its mel filters disagree")
    filters = Tensor.stored(cursor.file, cursor.position, shape, F32, "the mel filters")
    cursor.position += filters.nbytes
    return filters


def _record_begins(cursor: Cursor, name: str | None) -> bool:
    with suppress(DamagedError):
        return read_record_header(Cursor(cursor.file, cursor.position))[0] == name
    return False
