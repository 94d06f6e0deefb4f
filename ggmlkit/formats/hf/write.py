"""A folder that `from_pretrained` loads."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpoint import Checkpoint, Tensor, Vocabulary
from ...errors import UnsupportedError, listing
from ...quant import PLAIN
from ..cards import CARD, fine_tune_card
from ..quantised.library import Library
from ..reading.documents import Document, to_json
from ..safetensors import METADATA, write_tensors
from ..state_dicts import as_named, header_of
from ..torch.views import DTYPES
from ..vocabularies import write as vocabularies
from ..writing.file_types import main_type
from ..writing.output import OutputFile
from ..writing.target import Request, Target
from . import modules
from .module_files import DENSE, FILE_NAMES, module_files, with_limit
from .read import CONFIG, GENERATION_CONFIG, INDEXES, SAMPLING_KEYS, SHARD, STORAGE_FILES, WEIGHTS
from .side_files import side_files

SHARD_BYTES = 5 * 10**9


def _weights(
    tensors: Mapping[str, Tensor], source: Checkpoint, request: Request, library: Library | None
) -> list[OutputFile]:
    folder = request.path
    texts = header_of(source).get(METADATA, {})
    if source.canonical:
        texts = {**texts, "format": library.header_format if library else "pt"}
    planes = {
        name: library.planes(name, tensor)
        for name, tensor in tensors.items()
        if library and tensor.storage.quantised
    }
    total = sum(tensor.nbytes for tensor in tensors.values())
    shards = request.shards(tensors, default=1 + total // SHARD_BYTES)
    if len(shards) == 1:
        return [write_tensors(folder / "model.safetensors", tensors, texts, planes)]
    names = [
        f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))
    ]
    homes = {tensor: name for name, shard in zip(names, shards) for tensor in shard}
    for name, own in planes.items():
        homes |= dict.fromkeys((stored for stored, _ in own.values()), homes.pop(name))
    index = OutputFile(
        folder / INDEXES[0], to_json({"metadata": {"total_size": total}, "weight_map": homes})
    )
    return [
        index,
        *(write_tensors(folder / name, shard, texts, planes) for name, shard in zip(names, shards)),
    ]


def sampling_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.sampling.get("temperature") == 0:
        return {"do_sample": False}
    values = {SAMPLING_KEYS[key]: value for key, value in checkpoint.sampling.items()}
    if "top_k" in values:
        values["top_k"] = Document(values, "the model's sampling defaults").need("top_k", int)
    return values | {"do_sample": True} if values else {}


def _tokenizer(folder: Path, vocabulary: Vocabulary, request: Request) -> list[OutputFile]:
    if vocabulary.kind != "other" or vocabulary.originals:
        return vocabularies.for_hugging_face(folder, vocabulary, request)
    request.warn("the source has tokens but no tokenizer. Take that from the original model.")
    return [OutputFile(folder / "vocab.json", to_json(vocabulary.ids))]


def write_folder(
    tensors: Mapping[str, Tensor],
    documents: Mapping[str, Mapping[str, Any]],
    source: Checkpoint,
    request: Request,
    library: Library | None = None,
) -> list[OutputFile]:
    """`documents` are JSON files by their names."""
    folder = request.path
    documents = dict(documents)
    config = dict(documents[CONFIG])
    section = config.pop(modules.SECTION, None)
    documents[CONFIG] = config
    dense = {name: tensors[name] for name in tensors if section and name.startswith(DENSE)}
    tensors = {name: tensor for name, tensor in tensors.items() if name not in dense}
    floats = [tensor for tensor in tensors.values() if tensor.type in ("f16", "bf16", "f32", "f64")]
    if documents[CONFIG] and floats and (source.canonical or request.outtype):
        dtype = DTYPES[main_type(floats).name][0]
        documents[CONFIG] = {**documents[CONFIG], "dtype": dtype, "torch_dtype": dtype}
        if "dtype" in (text := documents[CONFIG].get("text_config") or {}):
            documents[CONFIG] = {**documents[CONFIG], "text_config": {**text, "dtype": dtype}}
    if source.lineage:
        documents[CONFIG] = {
            key: value for key, value in documents[CONFIG].items() if key != "_name_or_path"
        }
    files = _weights(tensors, source, request, library)
    files[0].supersedes = "|".join([*WEIGHTS, SHARD.pattern, vocabularies.FILE_NAMES, *FILE_NAMES])
    files += [
        OutputFile(folder / name, to_json(values)) for name, values in documents.items() if values
    ]
    if source.vocabulary:
        files += _tokenizer(folder, source.vocabulary, request)
    if source.lineage:
        files.append(OutputFile(folder / CARD, fine_tune_card(source.lineage), shared=True))
    if section:
        files = [with_limit(file, section) for file in files] + module_files(folder, section, dense)
    return files + _carried(source, folder, {file.path.name for file in files})


def _carried(source: Checkpoint, folder: Path, written: set[str]) -> list[OutputFile]:
    """A whole folder's other files. A tokenizer's go only if ggmlkit found none in them."""
    if source.format != "hf" or not source.metadata.get(CONFIG):
        return []
    home = source.files[0].parent
    outdated = STORAGE_FILES if source.canonical else ()
    paths = [path for path in side_files(home) if path.name not in (*written, *outdated)]
    if source.vocabulary:
        paths = [path for path in paths if not re.fullmatch(vocabularies.FILE_NAMES, path.name)]
    places = {path: Path(path.name) for path in paths}
    if modules.MODULES not in written:
        places |= modules.files_of(home)
    return [
        OutputFile(folder / place, path.read_bytes(), shared=True) for path, place in places.items()
    ]


def _copy(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    stored = checkpoint.metadata if checkpoint.format == "hf" else {}
    config = stored.get(CONFIG, {})
    generation = stored.get(GENERATION_CONFIG, {})
    foreign = [key for key in checkpoint.overrides if config and key not in config]
    if foreign:
        raise UnsupportedError(
            f"{CONFIG} has no {listing(foreign)}, and is only copied. Edit it in the result."
        )
    documents = {
        CONFIG: config and {**config, **checkpoint.overrides},
        GENERATION_CONFIG: generation,
    }
    return write_folder(as_named(checkpoint), documents, checkpoint, request)


TARGET = Target(
    _copy,
    lambda checkpoint, request: PLAIN,
    copies_from=frozenset({"torch", "safetensors", "hf"}),
    options=frozenset({"parts"}),
    f32_vectors=False,
    holds_parts=True,
)
