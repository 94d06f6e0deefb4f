"""A folder that `from_pretrained` loads."""

from pathlib import Path
from typing import Any

from ...quant import PLAIN
from ...registry import Checkpoint, Tensor, Vocabulary
from ..reading.documents import to_json
from ..safetensors import write_tensors
from ..torch.views import DTYPES
from ..vocabularies import write as vocabularies
from ..writing.file_types import main_type
from ..writing.output import OutputFile
from ..writing.target import Request, Target
from . import llama, whisper
from .read import CONFIG, SAMPLING_KEYS, SHARD, WEIGHTS

SHARD_BYTES = 5 * 10**9
_DESCRIBERS = {"llama": llama.describe, "whisper": whisper.describe}


def as_named(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors of a model that we only copy, under the names that its file gave them."""
    names = [tensor.source_name or name for name, tensor in checkpoint.tensors.items()]
    return dict(zip(names if checkpoint.architecture else checkpoint.tensors, checkpoint.tensors.values()))


def _weights(folder: Path, tensors: dict[str, Tensor], request: Request) -> list[OutputFile]:
    total = sum(tensor.nbytes for tensor in tensors.values())
    shards = request.shards(tensors, default=1 + total // SHARD_BYTES)
    if len(shards) == 1:
        return [write_tensors(folder / "model.safetensors", tensors)]
    names = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    homes = {tensor: name for name, shard in zip(names, shards) for tensor in shard}
    index = OutputFile(folder / WEIGHTS[0], to_json({"metadata": {"total_size": total}, "weight_map": homes}))
    return [index, *(write_tensors(folder / name, shard) for name, shard in zip(names, shards))]


def _token_ids(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "bos_token_id": vocabulary.bos,
        "eos_token_id": vocabulary.end_ids if vocabulary.stops else vocabulary.eos,
        "pad_token_id": vocabulary.pad,
    }


def _sampling(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.sampling.get("temperature") == 0:
        return {"do_sample": False}
    values = {SAMPLING_KEYS[key]: int(value) if key == "top_k" else value for key, value in checkpoint.sampling.items()}
    return values | {"do_sample": True} if values else {}


def _tokenizer(folder: Path, vocabulary: Vocabulary, request: Request) -> list[OutputFile]:
    if vocabulary.kind != "other" or vocabulary.originals:
        return vocabularies.for_hugging_face(folder, vocabulary, request)
    request.warn("the source has tokens but no tokenizer. Take that from the original model.")
    return [OutputFile(folder / "vocab.json", to_json(vocabulary.ids))]


def _write(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    folder, vocabulary = request.path, checkpoint.vocabulary
    describe = None if checkpoint.obstacles else _DESCRIBERS.get(checkpoint.architecture or "")
    config, generation = (dict(checkpoint.metadata.get(key, {})) for key in ("config", "generation_config"))
    described, tensors = describe(checkpoint, request) if describe else ({}, as_named(checkpoint))
    if describe and checkpoint.architecture == "llama":
        ids = _token_ids(vocabulary) if vocabulary else {}
        described |= ids
        generation = (generation or _sampling(checkpoint)) | ids
    if config := config | described:
        config |= dict.fromkeys(("dtype", "torch_dtype"), DTYPES[main_type(tensors.values()).name][0])
    request.leftovers = "|".join([*WEIGHTS, SHARD.pattern, vocabularies.FILE_NAMES])
    documents = {CONFIG: config, "generation_config.json": generation}
    if describe and checkpoint.architecture == "whisper":
        documents["preprocessor_config.json"] = whisper.preprocessor(checkpoint)
    return [
        *_weights(folder, tensors, request),
        *(OutputFile(folder / name, to_json(values)) for name, values in documents.items() if values),
        *(_tokenizer(folder, vocabulary, request) if vocabulary else []),
    ]


TARGET = Target(
    _write,
    lambda checkpoint, request: PLAIN,
    architectures=frozenset(_DESCRIBERS),
    copies_from=frozenset({"torch", "safetensors", "hf"}),
    options=frozenset({"parts"}),
    f32_vectors=False,
)
