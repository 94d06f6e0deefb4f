"""LLaMA in the five legacy containers, with their parts.

It is written byte for byte as the tools of its day did.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ...checkpoint import Checkpoint, File, Tensor, Vocabulary, assumed
from ...checkpoint.names import EMBEDDING
from ...errors import DamagedError
from ...formats.legacy import Header, Preamble, read_preamble
from ...formats.legacy.planar import as_planar, is_planar
from ...formats.legacy.records import CONTAINERS, Container, counted, write_record
from ...formats.reading.cursor import MAX_LAYERS
from ...formats.reading.opening import open_part
from ...formats.vocabularies import piece_list
from ...formats.writing.file_types import FILE_TYPES, label
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...models.decoders.llama import Llama
from ...quant import LAYOUTS, StorageType
from .meta_layout import (
    META,
    join_shards,
    meta_order,
    require_first_generation,
    sizes_from,
    split_shard,
    stated_multiple,
    usual_hidden_width,
)

_CURRENT_IN = {
    "ggml": "March 2023", "ggmf": "late March 2023", "ggjt1": "30 March to 12 May 2023",
    "ggjt2": "12 to 19 May 2023", "ggjt3": "19 May to 21 August 2023",
}  # fmt: skip
_LLAMA_2_ADVICE = {
    "norm_eps": "Llama 2 needs norm_eps=1e-5.",
    "context_length": "Llama 2 has 4096.",
}
MAX_PARTS = 64


def _unstored_values(grouped_queries: bool) -> dict[str, Any]:
    """Grouped-query attention came with Llama 2, so it suggests Llama 2's other values."""
    if grouped_queries:
        return {"norm_eps": 1e-5, "context_length": 4096}
    return {"norm_eps": 1e-6, "context_length": 2048}


def _vocabulary_of(preamble: Preamble) -> Vocabulary:
    vocabulary = piece_list.restore(preamble.entries, preamble.scores, "the file")
    stored = len(vocabulary)
    counted = preamble.values["vocab_size"]
    if stored >= counted:
        return vocabulary
    vocabulary = replace(
        vocabulary.resized(counted), tokens=(*vocabulary.tokens, "<pad>"), pad=stored
    )
    return vocabulary.noting(
        f"the header counts {counted:,} tokens and {stored:,} are stored, as in GPT4All's files. "
        "The missing pad token was supplied."
    )


def _as_stored(preamble: Preamble) -> Checkpoint:
    """All the parts as one, under the file's own names."""
    header = preamble.values
    container = preamble.container
    vocabulary = _vocabulary_of(preamble)
    if preamble.end == preamble.file.size:
        return Checkpoint(
            container.name,
            None,
            {},
            {},
            vocabulary,
            files=preamble.file.paths,
            description=container.description,
        )
    preambles = _all_parts(preamble)
    parts = [_whole_part(part) for part in preambles]
    description = container.description
    if is_planar(parts[0].values()):
        parts = [{name: as_planar(tensor) for name, tensor in part.items()} for part in parts]
        description += ", row-planar blocks"
    tensors = join_shards(parts, [part.file.path for part in preambles], header["embedding_length"])
    return Checkpoint(
        container.name,
        "llama",
        header,
        META.give(tensors),
        vocabulary,
        files=tuple(path for part in preambles for path in part.file.paths),
        description=description,
        metadata=header,
        canonical=False,
        programs=(f"llama.cpp of {_CURRENT_IN[container.name]}, not today's",),
    )


def read(stored: Checkpoint) -> Checkpoint:
    header = stored.metadata
    tensors = META.adopt(stored.tensors)
    sizes = sizes_from(tensors, header["head_count"], stored.name)
    sizes |= {
        key: header[key] for key in ("vocab_size", "embedding_length", "head_count", "layer_count")
    }
    unstored = _unstored_values(sizes["kv_head_count"] < header["head_count"]) | {
        "rope_base": 10000
    }
    may_be_llama_2 = CONTAINERS[stored.format].mappable and unstored["norm_eps"] == 1e-6
    advice = _LLAMA_2_ADVICE if may_be_llama_2 else {}
    reason = "legacy ggml files do not store it"
    notes = [assumed(key, value, reason, advice.get(key, "")) for key, value in unstored.items()]
    config = Llama(**sizes, **unstored).as_config()
    return replace(stored, config=config, tensors=tensors, canonical=True).noting(*notes)


def _all_parts(preamble: Preamble) -> list[Preamble]:
    """Parts split the embedding by columns, so its width counts them.

    Only their file names order them.
    """
    embedding = preamble.tensors().get(META.theirs(EMBEDDING))
    parts = 1
    if embedding and embedding.width:
        parts = preamble.values["embedding_length"] // embedding.width
    if not 1 < parts <= MAX_PARTS:
        return [preamble]
    path = preamble.file.path
    numbered = re.fullmatch(r"(.+)\.([1-9]\d?)", path.name)
    first = numbered[1] if numbered and int(numbered[2]) < parts else path.name
    paths = [path.with_name(f"{first}.{number}" if number else first) for number in range(parts)]
    preambles = [
        read_preamble(open_part(part, number + 1, parts), [HEADER])
        for number, part in enumerate(paths)
    ]
    for other in preambles:
        if (other.container, other.values, other.entries) != (
            preamble.container,
            preamble.values,
            preamble.entries,
        ):
            raise DamagedError(
                f"{other.file.path} and {path} have different headers, so they are parts of "
                "different models. Take all parts from one of them."
            )
    return preambles


def _whole_part(preamble: Preamble) -> dict[str, Tensor]:
    """Nothing counts the records, so a cut between two shows only by what the file lacks."""
    tensors = META.adopt(preamble.tensors())
    layers = preamble.values["layer_count"]
    if not 0 < layers <= MAX_LAYERS:
        raise preamble.file.damaged(f"its header claims {layers:,} layers")
    order = meta_order(layers, norm_before_feed_forward=preamble.container.mappable)
    missing = [name for name in order if name not in tensors]
    if missing:
        raise DamagedError(
            f"{preamble.file.path} is cut short: it ends after {preamble.file.size:,} bytes, with "
            f"{len(tensors)} of {len(order)} tensors. The first that is missing is "
            f"{META.theirs(missing[0])}. Take a sound copy."
        )
    return tensors


def _multiple_of(llama: Llama, checkpoint: Checkpoint, request: Request) -> int:
    """Old loaders compute the hidden width from this number, so it must give the real one."""
    width = llama.embedding_length
    hidden = llama.feed_forward_length
    is_llama_2_70b = llama.layer_count == 80 and llama.head_count == 8 * llama.kv_head_count
    stretch = 1.3 if is_llama_2_70b else 1
    for multiple in (stated_multiple(checkpoint), *range(256, 0, -1), hidden):
        if (
            type(multiple) is int
            and 0 < multiple < 2**31
            and usual_hidden_width(width, multiple, stretch) == hidden
        ):
            return multiple
    request.warn(
        f"the programs of 2023 cannot derive a hidden width of {hidden} from this header, and "
        "will refuse the file. ggmlkit reads it."
    )
    return hidden


def _vocabulary(container: Container, checkpoint: Checkpoint, request: Request) -> bytes:
    vocabulary = piece_list.storable(checkpoint, request)
    if vocabulary is None:
        vocabulary = piece_list.placeholder(checkpoint.config["vocab_size"], request)
    entries = piece_list.legacy_entries(vocabulary)
    scores = vocabulary.scores if container.version else ()
    piece_list.compare(vocabulary, piece_list.restore(entries, scores, ""), request)
    packed = [struct.pack("<f", score) for score in scores] or [b""] * len(entries)
    return b"".join(counted(entry) + score for entry, score in zip(entries, packed))


def _earlier_parts(path: Path) -> Iterator[Path]:
    """The numbered files that continue the one which is about to be replaced."""
    for part in (path.with_name(f"{path.name}.{number}") for number in count(1)):
        if not (
            path.is_file()
            and part.is_file()
            and File.open(part).head(32) == File.open(path).head(32)
        ):
            return
        yield part


def _write(container: Container, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    llama = require_first_generation(checkpoint, request)
    for key, value in _unstored_values(llama.kv_head_count < llama.head_count).items():
        request.warn_of_assumption(key, getattr(llama, key), value)
    unusual = {
        "multiple_of": _multiple_of(llama, checkpoint, request),
        "rotary_size": llama.head_size,
    }
    header = HEADER.pack(llama.as_config() | unusual, FILE_TYPES[label(checkpoint, request)])
    preamble = container.prefix + header + _vocabulary(container, checkpoint, request)
    files = []
    parts = request.parts or 1
    for index in range(parts):
        out = OutputFile(
            request.path.with_name(request.path.name + (f".{index}" if index else "")), preamble
        )
        for name in meta_order(llama.layer_count, norm_before_feed_forward=container.mappable):
            tensor = split_shard(name, checkpoint.tensors[name], index, parts)
            write_record(out, META.theirs(name), tensor, container.alignment)
        files.append(out)
    files[0].supersedes = "|".join(re.escape(path.name) for path in _earlier_parts(request.path))
    return files


def _types(
    container: Container, checkpoint: Checkpoint, request: Request
) -> dict[str, StorageType]:
    return LAYOUTS[container.era]


HEADER = Header(
    "llama",
    ("vocab_size", "embedding_length", "multiple_of", "head_count", "layer_count", "rotary_size"),
    r"tok_embeddings\.|layers\.|norm\.|output\.",
    dated_by_container=True,
    first_tensor="tok_embeddings.weight",
    read=_as_stored,
)
TARGETS = {
    name: Target(
        partial(_write, container),
        partial(_types, container),
        options=frozenset(() if container.mappable else {"parts"}),
        mixes="ggjt3" if name == "ggjt3" else None,
        one_type=name != "ggjt3",
        output="always",
    )
    for name, container in CONTAINERS.items()
}
