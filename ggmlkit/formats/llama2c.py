"""llama2.c's three versions: a header, then each kind of tensor for all layers in turn."""

import math
import struct
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ..errors import DamagedError, UnsupportedError, UsageError
from ..quant import F32, Bytes, StorageType, int8_groups
from ..registry import Checkpoint, File, Tensor, assumed
from ..registry.sources import Computed, Planes, Source, Stored
from ..schemas import Llama
from .llama_limits import require_first_generation, warn_of_changes
from .llama_names import META, OUTPUT
from .reading.cursor import Cursor
from .vocabularies import tokenizer_bin
from .writing.output import Custom, OutputFile, Stream
from .writing.target import Request, Target

MAGIC = b"24ka"
NORM_EPS = 1e-5
ROPE_TABLES = "rope_tables"  # cosines then sines, which run.c skips
_SIZES = (
    "embedding_length", "feed_forward_length", "layer_count", "head_count", "kv_head_count", "vocab_size",
    "context_length",
)  # fmt: skip
_ATTENTION, _FEED_FORWARD = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_down", "ffn_up")
_V0_ORDER = ("token_embd", "attn_norm", *_ATTENTION, "ffn_norm", *_FEED_FORWARD, "output_norm", ROPE_TABLES)
_V1_ORDER = ("attn_norm", "ffn_norm", "output_norm", "token_embd", *_ATTENTION, *_FEED_FORWARD)


def _order(version: int, layers: int, tied: bool) -> Iterator[str]:
    for name in _V1_ORDER if version else _V0_ORDER:
        if name.startswith(("attn", "ffn")):
            yield from (f"blk.{n}.{name}.weight" for n in range(layers))
        else:
            yield name if name == ROPE_TABLES else f"{name}.weight"
    if not tied:
        yield OUTPUT


def _config(sizes: tuple[int, ...]) -> Llama:
    values = dict(zip(_SIZES, sizes))
    values["vocab_size"] = abs(values["vocab_size"])
    head_size = values["embedding_length"] // max(1, values["head_count"])
    return Llama(**values, head_size=head_size, norm_eps=NORM_EPS, rope_base=10000.0)  # type: ignore[arg-type]


def sniff(file: File) -> bool:
    """Version 0 has no magic, so a header that makes sense has to do."""
    head = file.head(28)
    if head.startswith(MAGIC) or len(head) < 28:
        return head.startswith(MAGIC)
    width, hidden, _, heads, _, vocabulary, context = sizes = struct.unpack("<7i", head)
    try:
        _config(sizes)
    except DamagedError:
        return False
    return bool(width % heads == 0 and max(width, hidden, abs(vocabulary), context) <= 1 << 22)


def read(file: File) -> Checkpoint:
    cursor, group = Cursor(file), 0
    version = cursor.unpack("4xi")[0] if file.head(4) == MAGIC else 0
    if cursor.position and version not in (1, 2):
        raise UnsupportedError(f"{file.path} is llama2.c version {version}; ggmlkit reads 0 to 2. Export it again.")
    sizes = cursor.unpack("7i")
    llama, tied = _config(sizes), sizes[5] > 0
    if version:
        tied, group = cursor.unpack("Bi")
        cursor.position = 256
    shapes = llama.shapes() | {ROPE_TABLES: (llama.context_length, llama.head_size)}
    tensors = {}
    for name in _order(version, llama.layer_count, tied):
        if version == 2 and len(shapes[name]) == 2:
            tensors[name] = _read_groups(cursor, META.theirs(name), shapes[name], group)
        else:
            tensors[name] = Tensor.stored(file, cursor.position, shapes[name], F32, META.theirs(name))
            cursor.position += tensors[name].nbytes
    if not cursor.at_end:
        raise file.damaged(f"its llama2.c header accounts for {cursor.position:,} bytes of {file.size:,}")
    tensors.pop(ROPE_TABLES, None)
    notes = [assumed("norm_eps", NORM_EPS, "llama2.c fixes it"), assumed("rope_base", 10000, "llama2.c fixes it")]
    if version == 2 and llama.feed_forward_length % group:
        notes.append(
            f"the group size {group} does not divide the hidden width {llama.feed_forward_length}. ggmlkit reads "
            "this file correctly, but runq.c computes wrong results from it. Convert it to llama2c-v2 to mend that."
        )
    return Checkpoint(
        f"llama2c-v{version}",
        "llama",
        llama.as_config(),
        tensors,
        notes=tuple(notes),
        files=file.paths,
        description=f"llama2.c version {version}" + (f", groups of {group}" if version == 2 else ""),
        metadata={"group_size": group},
    )


def _read_groups(cursor: Cursor, name: str, shape: tuple[int, ...], group: int) -> Tensor:
    """All of a matrix's codes, then all its scales."""
    file, start, (rows, width) = cursor.file, cursor.position, shape
    if group <= 0 or rows * width % group:
        raise file.damaged(f"the group size {group} does not divide {name}")
    cursor.position += rows * width + rows * width // group * 4
    file.require(cursor.position, name)
    # Groups that cross the ends of rows are exactly smaller groups, of which neighbours share a scale.
    common = math.gcd(group, width)
    flat = Stored(file, start + rows * width, rows * width // group, 4)

    def repeated(first: int, stop: int) -> Bytes:
        groups = np.arange(first * width, stop * width, common) // group
        scales: Bytes = flat.rows(0, flat.count)[groups].reshape(stop - first, -1)
        return scales

    scales: Source = Stored(file, flat.offset, rows, width // group * 4)
    areas = {"q": Stored(file, start, rows, width), "d": scales if common == group else Computed(rows, repeated)}
    return Tensor(shape, int8_groups(common), Planes(areas, rows, width // common), name, cursor.position - start)


def _types(version: int, checkpoint: Checkpoint, request: Request) -> Mapping[str, StorageType]:
    if version < 2:
        return {"f32": F32}
    llama = Llama.of(checkpoint)
    widths = math.gcd(llama.embedding_length, llama.feed_forward_length)
    stored = checkpoint.tensors["blk.0.attn_q.weight"].storage
    group = request.group_size or math.gcd(widths, stored.block if int8_groups(1).holds_codes_of(stored) else 64)
    if widths % group:
        raise UnsupportedError(
            f"a group size of {group} does not divide both widths, {llama.embedding_length} and "
            f"{llama.feed_forward_length}, so runq.c would compute wrong results. Use a divisor of {widths}."
        )
    if group < 32 and not request.group_size:
        request.warn(f"the widths allow no group size above {group}, so the scales take much of the file.")
    return {"q8_0": int8_groups(group)}


def _write(version: int, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    if request.path.name == tokenizer_bin.NAME:
        raise UsageError(f"the vocabulary is written to {tokenizer_bin.NAME}. Give the model another name.")
    if not Llama.of(checkpoint).has_usual_head_size:  # nothing could find its tensors, so not even with --lossy
        raise UnsupportedError(f"{request.to} has no room for this model's head size (head_dim). Choose gguf or hf.")
    llama, tensors = require_first_generation(checkpoint, request), checkpoint.tensors
    warn_of_changes(llama, request, norm_eps=NORM_EPS)
    sizes, tied = [getattr(llama, key) for key in _SIZES], OUTPUT not in tensors
    if version:
        group = tensors["token_embd.weight"].storage.block if version == 2 else 0
        header = struct.pack("<4s8iBi", MAGIC, version, *sizes, tied, group).ljust(256, b"\0")
    else:
        sizes[5] *= 1 if tied else -1
        header = struct.pack("<7i", *sizes)
    out = OutputFile(request.path, header)
    for name in _order(version, llama.layer_count, tied):
        if name == ROPE_TABLES:
            out.add(*(_rope_table(llama, function) for function in (np.cos, np.sin)))
        elif tensors[name].storage is F32:
            out.add(tensors[name])
        else:
            out.add(Custom(tensors[name].nbytes, partial(_write_groups, tensors[name])))
    return [out, *tokenizer_bin.beside(checkpoint, request)]


def _rope_table(llama: Llama, function: np.ufunc) -> Tensor:
    frequencies = np.array(llama.rope_frequencies(), np.float32)

    def rows(start: int, stop: int) -> Bytes:
        return F32.encode(function(np.outer(np.arange(start, stop, dtype=np.float32), frequencies)))

    return Tensor((llama.context_length, len(frequencies)), F32, Computed(llama.context_length, rows))


def _write_groups(tensor: Tensor, stream: Stream) -> None:
    group, file = tensor.storage.block, stream.file
    positions = [file.tell(), file.tell() + tensor.size]
    for tile in stream.tiles(tensor):
        for index, area in enumerate(np.hsplit(tile.reshape(-1, group + 4), [group])):
            file.seek(positions[index])
            positions[index] += file.write(area.tobytes())


TARGETS = {
    f"llama2c-v{version}": Target(
        partial(_write, version),
        partial(_types, version),
        options=frozenset({"group_size"} if version == 2 else ()),
        one_type=True,
    )
    for version in range(3)
}
