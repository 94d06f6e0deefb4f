"""A safetensors file: a length, a JSON table of tensors, then their data with no gaps."""

import json
import math
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from ..checkpoint import File, Tensor
from ..errors import UnsupportedError
from ..quant import PLAIN, CodedType, StorageType, UnknownType, unknown_type
from ..quant.float8 import Float8Rows
from ..quant.layout import Layout
from .reading.cursor import MAX_HEADER_BYTES, MAX_TENSORS, Cursor, refuse_overlaps
from .reading.documents import Document
from .reading.plain_text import decode_text
from .writing.output import Custom, OutputFile, Piece, in_planes

# For each area of a quantised matrix's blocks, the name and type of the tensor that holds it.
Planes = Mapping[str, tuple[str, StorageType]]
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


class _Entry(NamedTuple):
    name: str
    kind: StorageType
    shape: tuple[int, ...]


def _entries_and_piece(matrix: Tensor, planes: Planes) -> tuple[list[_Entry], Custom]:
    kind = matrix.storage
    assert isinstance(kind, CodedType) and isinstance(kind.layout, Layout | Float8Rows)
    entries = []
    for area, size in kind.layout.areas.items():
        name, plain = planes[area]
        width = matrix.width // kind.block * size // plain.size
        entries.append(_Entry(name, plain, (*matrix.shape[:-1], width)))
    return entries, in_planes(matrix, list(kind.layout.areas.values()))


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    texts: Mapping[str, str] | None = None,
    planes: Mapping[str, Planes] = MappingProxyType({}),
) -> OutputFile:
    """`planes` says how each quantised tensor is stored."""
    wide = [name for name, tensor in tensors.items() if tensor.type == "c128"]
    if wide:
        raise UnsupportedError(
            f"safetensors has no complex128, as {wide[0]} is. Choose --to torch."
        )
    entries: list[_Entry] = []
    pieces: list[Piece] = []
    # The widest come first, which keeps each one aligned.
    for name in sorted(
        tensors, key=lambda name: -4 if name in planes else -tensors[name].storage.size
    ):
        tensor = tensors[name]
        if name in planes:
            own, piece = _entries_and_piece(tensor, planes[name])
            entries += own
            pieces.append(piece)
        else:
            entries.append(_Entry(name, tensor.storage, tensor.shape))
            pieces.append(tensor)
    header: dict[str, object] = {METADATA: {"format": "pt", **(texts or {})}}
    offset = 0
    for name, kind, shape in entries:
        span = [offset, offset + kind.bytes_for(math.prod(shape))]
        offset = span[1]
        header[name] = {"dtype": kind.name.upper(), "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return OutputFile(path, struct.pack("<Q", len(text)), text, *pieces)
