"""llama2.c's tokenizer.bin: the longest length, then each piece's score, length and bytes."""

import struct

import numpy as np

from ...checkpoint import Checkpoint, File, Vocabulary
from ...checkpoint.vocabulary import SPACE
from ..reading.cursor import MAX_TOKENS, Cursor
from ..reading.documents import whole
from ..writing.output import OutputFile
from ..writing.target import Request
from .piece_list import compare, restore, storable

NAME = "tokenizer.bin"
LONGEST_PIECE = 4095


def sniff(file: File) -> bool:
    """The first piece is the unknown token. Its score is zero, or absent in the oldest files."""
    head = file.head(17)
    if len(head) < 17:
        return False
    longest, score, length = struct.unpack_from("<IfI", head)
    return _is_unscored(file) or (0 < length <= longest <= LONGEST_PIECE and score == 0)


def _is_unscored(file: File) -> bool:
    return file.head(9) == b"\x05\0\0\0<unk>"


def read(file: File) -> Vocabulary:
    data = whole(file)
    before = 0 if _is_unscored(file) else 4
    # Nothing counts the pieces.
    count = 0
    position = before
    while position < len(data) and count <= MAX_TOKENS:
        position += (
            before + 4 + int.from_bytes(data[position + before : position + before + 4], "little")
        )
        count += 1
    cursor = Cursor(file, before, "the vocabulary")
    entries, scores = cursor.strings(
        cursor.limited(count, MAX_TOKENS, "tokens"), before=before, longest=LONGEST_PIECE
    )
    return restore(entries, np.frombuffer(scores, "<f4").tolist(), str(file.path))


def encode(vocabulary: Vocabulary, request: Request) -> bytes:
    entries = [
        (f"\n{token}\n" if index in (1, 2) else token)
        .replace(SPACE, " ")
        .encode(errors="surrogateescape")
        for index, token in enumerate(vocabulary.tokens)
    ]
    compare(vocabulary, restore(entries, vocabulary.scores, ""), request)
    records = [
        struct.pack("<fI", score, len(entry)) + entry
        for score, entry in zip(vocabulary.scores, entries)
    ]
    return struct.pack("<I", max(map(len, entries), default=0)) + b"".join(records)


def beside(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    vocabulary = storable(checkpoint, request)
    if vocabulary is None:
        return []
    return [OutputFile(request.path.with_name(NAME), encode(vocabulary, request), shared=True)]
