"""llama2.c's three versions: a header, then each kind of tensor for all layers in turn.

Names are its model.py's.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..checkpoint import Checkpoint, File, Tensor
from ..checkpoint.sources import Computed, Planes, Source, Stored
from ..errors import UnsupportedError
from ..quant import F32, Bytes, int8_groups
from .reading.cursor import MAX_LAYERS, Cursor
from .writing.output import OutputFile, in_planes

MAGIC = b"24ka"
NORM_EPS = 1e-5
ROPE_BASE = 10000.0
PROGRAMS = [("llama2.c's run.c",), (), ("llama2.c's runq.c",)]  # by version
_ROPE_TABLES = "rope_tables"  # cosines then sines, which run.c skips
_ATTENTION = tuple(f"attention.{name}" for name in ("wq", "wk", "wv", "wo"))
_FEED_FORWARD = tuple(f"feed_forward.{name}" for name in ("w1", "w2", "w3"))
_V0_ORDER = (
    "tok_embeddings",
    "attention_norm",
    *_ATTENTION,
    "ffn_norm",
    *_FEED_FORWARD,
    "norm",
    _ROPE_TABLES,
)
_V1_ORDER = ("attention_norm", "ffn_norm", "norm", "tok_embeddings", *_ATTENTION, *_FEED_FORWARD)


class Header(NamedTuple):
    embedding_length: int
    feed_forward_length: int
    layer_count: int
    head_count: int
    kv_head_count: int
    vocab_size: int  # negative in version 0 if the output is not tied
    context_length: int

    @property
    def head_size(self) -> int:
        return self.embedding_length // self.head_count

    @property
    def is_sound(self) -> bool:
        if (
            min(self._replace(vocab_size=abs(self.vocab_size))) <= 0
            or self.layer_count > MAX_LAYERS
        ):
            return False
        return (
            self.head_count % self.kv_head_count == 0
            and self.head_size > 0
            and self.head_size % 2 == 0
        )

    def tensors(self, version: int, tied: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Names and shapes, in stored order."""
        width = self.embedding_length
        hidden = self.feed_forward_length
        queries = self.head_count * self.head_size
        keys = self.kv_head_count * self.head_size
        in_layer = {
            **dict.fromkeys(("attention_norm", "ffn_norm"), (width,)),
            **dict(
                zip(_ATTENTION, [(queries, width), (keys, width), (keys, width), (width, queries)])
            ),
            **dict(zip(_FEED_FORWARD, [(hidden, width), (width, hidden), (hidden, width)])),
        }
        for name in (*(_V1_ORDER if version else _V0_ORDER), *(() if tied else ("output",))):
            if name in in_layer:
                yield from (
                    (f"layers.{n}.{name}.weight", in_layer[name]) for n in range(self.layer_count)
                )
            elif name == _ROPE_TABLES:
                yield name, (self.context_length, self.head_size)
            else:
                yield (
                    f"{name}.weight",
                    (width,) if name == "norm" else (abs(self.vocab_size), width),
                )


def sniff(file: File) -> bool:
    """Version 0 has no magic, so a header that makes sense has to do."""
    head = file.head(28)
    if head.startswith(MAGIC) or len(head) < 28:
        return head.startswith(MAGIC)
    header = Header(*struct.unpack("<7i", head))
    return (
        header.is_sound
        and header.embedding_length % header.head_count == 0
        and max(map(abs, header)) <= 1 << 22
    )


def read(file: File) -> Checkpoint:
    cursor = Cursor(file)
    group = 0
    version = cursor.unpack("4xi")[0] if file.head(4) == MAGIC else 0
    if cursor.position and version not in (1, 2):
        raise UnsupportedError(
            f"{file.path} is llama2.c version {version}; ggmlkit reads 0 to 2. Export it again."
        )
    header = Header(*cursor.unpack("7i"))
    if not header.is_sound:
        raise file.damaged("its llama2.c header has impossible sizes")
    tied = header.vocab_size > 0
    if version:
        tied, group = cursor.unpack("Bi")
        cursor.position = 256
    tensors = {}
    for name, shape in header.tensors(version, tied):
        if version == 2 and len(shape) == 2:
            tensors[name] = _read_groups(cursor, name, shape, group)
        else:
            tensors[name] = Tensor.stored(file, cursor.position, shape, F32, name)
            cursor.position += tensors[name].nbytes
    if not cursor.at_end:
        raise file.damaged(
            f"its llama2.c header accounts for {cursor.position:,} bytes of {file.size:,}"
        )
    tensors.pop(_ROPE_TABLES, None)
    crosses_rows = version == 2 and header.feed_forward_length % group
    warning = (
        f"the group size {group} does not divide the hidden width {header.feed_forward_length}. "
        "ggmlkit reads this file correctly, but runq.c computes wrong results from it. "
        "Convert it to llama2c-v2 to mend that."
    )
    return Checkpoint(
        f"llama2c-v{version}",
        None,
        header._replace(vocab_size=abs(header.vocab_size))._asdict(),
        tensors,
        notes=(warning,) if crosses_rows else (),
        files=file.paths,
        description=f"llama2.c version {version}"
        + (f", groups of {group}" if version == 2 else ""),
        metadata=header._asdict(),
        canonical=False,
        programs=() if crosses_rows else PROGRAMS[version],
    )


def _read_groups(cursor: Cursor, name: str, shape: tuple[int, ...], group: int) -> Tensor:
    """All of a matrix's codes, then all its scales."""
    file = cursor.file
    start = cursor.position
    (rows, width) = shape
    if group <= 0 or rows * width % group:
        raise file.damaged(f"the group size {group} does not divide {name}")
    cursor.position += rows * width + rows * width // group * 4
    file.require(cursor.position, name)
    # Groups that cross the ends of rows are exactly smaller groups, of which neighbours share a
    # scale.
    common = math.gcd(group, width)
    flat = Stored(file, start + rows * width, rows * width // group, 4)

    def repeated(first: int, stop: int) -> Bytes:
        groups = np.arange(first * width, stop * width, common) // group
        scales: Bytes = flat.rows(0, flat.count)[groups].reshape(stop - first, -1)
        return scales

    scales: Source = Stored(file, flat.offset, rows, width // group * 4)
    areas = {
        "q": Stored(file, start, rows, width),
        "d": scales if common == group else Computed(rows, repeated),
    }
    return Tensor(
        shape,
        int8_groups(common),
        Planes(areas, rows, width // common),
        name,
        cursor.position - start,
    )


def write(path: Path, version: int, header: Header, tensors: Mapping[str, Tensor]) -> OutputFile:
    tied = "output.weight" not in tensors
    if version:
        group = tensors["tok_embeddings.weight"].storage.block if version == 2 else 0
        out = OutputFile(
            path, struct.pack("<4s8iBi", MAGIC, version, *header, tied, group).ljust(256, b"\0")
        )
    else:
        signed = header if tied else header._replace(vocab_size=-header.vocab_size)
        out = OutputFile(path, struct.pack("<7i", *signed))
    for name, _ in header.tensors(version, tied):
        if name == _ROPE_TABLES:
            out.add(*(_rope_table(header, function) for function in (np.cos, np.sin)))
        elif tensors[name].storage is F32:
            out.add(tensors[name])
        else:
            out.add(in_planes(tensors[name], [tensors[name].storage.block, F32.size]))
    return out


def _rope_table(header: Header, function: np.ufunc) -> Tensor:
    size = header.head_size
    frequencies = np.array(
        [math.pow(ROPE_BASE, -pair / size) for pair in range(0, size, 2)], np.float32
    )

    def rows(start: int, stop: int) -> Bytes:
        return F32.encode(function(np.outer(np.arange(start, stop, dtype=np.float32), frequencies)))

    return Tensor(
        (header.context_length, len(frequencies)), F32, Computed(header.context_length, rows)
    )
