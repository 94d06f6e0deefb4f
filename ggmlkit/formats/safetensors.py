"""A safetensors file: a length, a JSON table of tensors, then their data with no gaps."""

import json
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..checkpoint import File, Tensor
from ..errors import UnsupportedError
from ..quant import PLAIN, UnknownType, unknown_type
from .reading.cursor import MAX_HEADER_BYTES, MAX_TENSORS, Cursor, refuse_overlaps
from .reading.documents import Document
from .reading.plain_text import decode_text
from .writing.output import OutputFile

METADATA = "__metadata__"


def sniff(file: File) -> bool:
    head = file.head(9)
    return head[8:] == b"{" and head[4:8] == bytes(4)


def read_tensors(file: File) -> tuple[dict[str, Tensor], dict[str, str]]:
    """And the texts that its header holds beside them."""
    cursor = Cursor(file)
    size = cursor.limited(cursor.integer("Q"), MAX_HEADER_BYTES, "bytes")
    header = Document.parse(decode_text(cursor.take(size), f"the header of {file.path}"), file.path)
    cursor.limited(len(header.values), MAX_TENSORS, "tensors")
    entries = []
    for name in header.values.keys() - {METADATA}:
        entry = header.section(name)
        offsets = entry.items("data_offsets", int)
        if len(offsets) != 2 or not 0 <= offsets[0] <= offsets[1]:
            raise file.damaged(f"{name} has the impossible range {offsets}")
        entries.append((offsets[0], offsets[1], name, entry))
    tensors = {}
    # In file order, so that a cut names its first victim.
    for start, stop, name, entry in sorted(entries):
        dtype = entry.need("dtype", str)
        storage = PLAIN.get(dtype.lower()) or unknown_type(f"{dtype:.20}".lower())
        tensors[name] = Tensor.stored(
            file, 8 + size + start, entry.items("shape", int), storage, name
        )
        if isinstance(storage, UnknownType):
            file.require(8 + size + stop, name)
            tensors[name] = replace(tensors[name], file_bytes=stop - start)
        elif tensors[name].nbytes != stop - start:
            raise file.damaged(
                f"{name} has {stop - start:,} bytes, and its shape needs {tensors[name].nbytes:,}"
            )
    refuse_overlaps(file, ((start, stop - start, name) for start, stop, name, _ in entries))
    texts = header.values.get(METADATA)
    if not isinstance(texts, dict):
        return tensors, {}
    return tensors, {key: text for key, text in texts.items() if isinstance(text, str)}


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], texts: Mapping[str, str] | None = None
) -> OutputFile:
    wide = [name for name, tensor in tensors.items() if tensor.type == "c128"]
    if wide:
        raise UnsupportedError(
            f"safetensors has no complex128, as {wide[0]} is. Choose --to torch."
        )
    header: dict[str, object] = {METADATA: {"format": "pt", **(texts or {})}}
    # Keeps each one aligned.
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].storage.size)
    offset = 0
    for name, tensor in widest_first:
        span = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
        header[name] = {"dtype": tensor.type.upper(), "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return OutputFile(
        path, struct.pack("<Q", len(text)), text, *(tensor for _, tensor in widest_first)
    )
