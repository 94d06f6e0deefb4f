"""Writing LLaMA in a legacy container, byte for byte as the tools of its day did."""

import re
import struct
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from pathlib import Path

from ...quant import LAYOUTS, StorageType
from ...registry import Checkpoint, File
from ...schemas import Llama
from ..llama_limits import require_first_generation, warn_of_changes
from ..llama_names import META, meta_order, split_shard, usual_hidden_width
from ..vocabularies import piece_list
from ..writing.file_types import FILE_TYPES, label
from ..writing.output import OutputFile
from ..writing.target import Request, Target
from . import whisper
from .llama import unstored_values
from .records import CONTAINERS, Container, counted, write_record


def _types(container: Container, checkpoint: Checkpoint, request: Request) -> Mapping[str, StorageType]:
    return whisper.types(request) if checkpoint.architecture == "whisper" else LAYOUTS[container.era]


def _multiple_of(llama: Llama, checkpoint: Checkpoint, request: Request) -> int:
    """Old loaders compute the hidden width from this number, so it must give the real one."""
    width, hidden = llama.embedding_length, llama.feed_forward_length
    stretch = 1.3 if llama.layer_count == 80 and llama.head_count == 8 * llama.kv_head_count else 1  # Llama 2 70B
    for multiple in (checkpoint.metadata.get("multiple_of", 256), *range(256, 0, -1), hidden):
        if type(multiple) is int and 0 < multiple < 2**31 and usual_hidden_width(width, multiple, stretch) == hidden:
            return multiple
    request.warn(
        f"the programs of 2023 cannot derive a hidden width of {hidden} from this header, and will refuse "
        "the file. ggmlkit reads it."
    )
    return hidden


def _vocabulary(container: Container, checkpoint: Checkpoint, request: Request) -> bytes:
    vocabulary = piece_list.storable(checkpoint, request) or piece_list.placeholder(
        checkpoint.config["vocab_size"], request
    )
    entries = piece_list.legacy_entries(vocabulary)
    scores = vocabulary.scores if container.version else ()
    piece_list.compare(vocabulary, piece_list.restore(entries, scores, ""), request)
    packed = [struct.pack("<f", score) for score in scores] or [b""] * len(entries)
    return b"".join(counted(entry) + score for entry, score in zip(entries, packed))


def _earlier_parts(path: Path) -> Iterator[Path]:
    """The numbered files that continue the one which is about to be replaced."""
    for part in (path.with_name(f"{path.name}.{number}") for number in count(1)):
        if not (path.is_file() and part.is_file() and File.open(part).head(32) == File.open(path).head(32)):
            return
        yield part


def _write(container: Container, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    if checkpoint.architecture == "whisper":
        return whisper.write(checkpoint, request)
    llama = require_first_generation(checkpoint, request)
    warn_of_changes(llama, request, **unstored_values(llama.kv_head_count < llama.head_count))
    header = struct.pack(
        "<7i",
        llama.vocab_size,
        llama.embedding_length,
        _multiple_of(llama, checkpoint, request),
        llama.head_count,
        llama.layer_count,
        llama.head_size,
        FILE_TYPES[label(checkpoint, request)],
    )
    front = container.prefix + header + _vocabulary(container, checkpoint, request)
    request.leftovers = "|".join(re.escape(path.name) for path in _earlier_parts(request.path))
    files, parts = [], request.parts or 1
    for index in range(parts):
        out = OutputFile(request.path.with_name(request.path.name + (f".{index}" if index else "")), front)
        for name in meta_order(llama.layer_count, norm_before_feed_forward=container.mappable):
            tensor = split_shard(name, checkpoint.tensors[name], index, parts)
            write_record(out, META.theirs(name), tensor, container.alignment)
        files.append(out)
    return files


TARGETS = {
    name: Target(
        partial(_write, container),
        partial(_types, container),
        architectures=frozenset({"llama", "whisper"} if name == "ggml" else {"llama"}),
        options=frozenset(() if container.mappable else {"parts"}),
        mixes="ggjt3" if name == "ggjt3" else None,
        one_type=name != "ggjt3",
        ties=False,
    )
    for name, container in CONTAINERS.items()
}
