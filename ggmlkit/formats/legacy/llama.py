"""Reading LLaMA from a legacy file and the other parts beside it."""

import re
from dataclasses import replace
from typing import Any

from ...errors import DamagedError
from ...registry import Checkpoint, Tensor, assumed
from ...schemas import Llama
from ...schemas.base import MAX_LAYERS
from ..llama_names import EMBEDDING, META, join_shards, meta_order, sizes_from
from ..reading.opening import open_part
from ..vocabularies.piece_list import restore
from .families import Front, read_front
from .planar import as_planar, is_planar

MAX_PARTS = 64


def unstored_values(grouped_queries: bool) -> dict[str, Any]:
    """Grouped-query attention came with Llama 2, so it suggests Llama 2's other values."""
    return {"norm_eps": 1e-5, "context_length": 4096} if grouped_queries else {"norm_eps": 1e-6, "context_length": 2048}


def read(front: Front) -> Checkpoint:
    header, container = front.header, front.container
    vocabulary = restore(front.entries, front.scores, "the file")
    if len(vocabulary) < header["vocab_size"]:
        vocabulary = replace(vocabulary.resized(header["vocab_size"]), tokens=(*vocabulary.tokens, "<pad>"))
        vocabulary = replace(vocabulary, pad=len(front.entries)).noting(
            f"the header counts {len(vocabulary):,} tokens and {len(front.entries):,} are stored, as in GPT4All's "
            "files. The missing pad token was supplied."
        )
    if front.end == front.file.size:
        return Checkpoint(
            container.name, None, {}, {}, vocabulary, files=front.file.paths, description=container.description
        )
    fronts = _all_parts(front)
    parts = [_whole_part(part) for part in fronts]
    planar = is_planar(parts[0].values())
    if planar:
        parts = [{name: as_planar(tensor) for name, tensor in part.items()} for part in parts]
    paths = [part.file.path for part in fronts]
    tensors = join_shards(parts, paths, header["embedding_length"])
    sizes = sizes_from(tensors, header["head_count"], paths[0])
    unstored = {**unstored_values(sizes["kv_head_count"] < header["head_count"]), "rope_base": 10000}
    sizes |= {key: header[key] for key in ("vocab_size", "embedding_length", "head_count", "layer_count")}
    notes = [assumed(key, value, "legacy ggml files do not store it") for key, value in unstored.items()]
    if container.mappable and unstored["norm_eps"] == 1e-6:
        notes[0] += " Llama 2 needs norm_eps=1e-5."
        notes[1] += " Llama 2 has 4096."
    return Checkpoint(
        container.name,
        "llama",
        Llama(**sizes, **unstored).as_config(),
        tensors,
        vocabulary,
        notes=tuple(notes),
        files=tuple(path for part in fronts for path in part.file.paths),
        description=container.description + (", row-planar blocks" if planar else ""),
        metadata={"multiple_of": header["multiple_of"]},
    )


def _all_parts(front: Front) -> list[Front]:
    """Parts split the embedding by columns, so its width counts them. Only their file names order them."""
    embedding = front.tensors().get(META.theirs(EMBEDDING))
    count = front.header["embedding_length"] // embedding.width if embedding and embedding.width else 1
    if not 1 < count <= MAX_PARTS:
        return [front]
    path = front.file.path
    numbered = re.fullmatch(r"(.+)\.([1-9]\d?)", path.name)
    first = numbered[1] if numbered and int(numbered[2]) < count else path.name
    paths = [path.with_name(f"{first}.{number}" if number else first) for number in range(count)]
    fronts = [read_front(open_part(part, number + 1, count)) for number, part in enumerate(paths)]
    for other in fronts:
        if (other.container, other.header, other.entries) != (front.container, front.header, front.entries):
            raise DamagedError(
                f"{other.file.path} and {path} have different headers, so they are parts of different models. "
                "Take all parts from one download."
            )
    return fronts


def _whole_part(front: Front) -> dict[str, Tensor]:
    """Nothing counts the records, so a file that was cut between two shows only by what it lacks."""
    tensors, layers = META.adopt(front.tensors()), front.header["layer_count"]
    if not 0 < layers <= MAX_LAYERS:
        raise front.file.damaged(f"its header claims {layers:,} layers")
    order = meta_order(layers, norm_before_feed_forward=front.container.mappable)
    if missing := [name for name in order if name not in tensors]:
        raise DamagedError(
            f"{front.file.path} is cut short: it ends after {front.file.size:,} bytes, with {len(tensors)} of "
            f"{len(order)} tensors. The first that is missing is {META.theirs(missing[0])}. Download it again."
        )
    return tensors
