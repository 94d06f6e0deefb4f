"""From a canonical checkpoint to a folder."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.names import OUTPUT
from ...checkpoint.sources import Computed
from ...checkpoint.stacks import as_floats
from ...formats import hf, quantised
from ...formats.reading.documents import to_json
from ...formats.vocabularies.side_files import suppression
from ...formats.writing.output import OutputFile
from ...formats.writing.target import Request, Target
from ...models import Family, families
from ...nn import Architecture, Transformer, Values
from ...nn.embedder import Embedder
from ...quant import BF16, F16, PLAIN, DecodedType
from .. import embedders
from ..config import refuse_losses
from ..divisors import without_divisors
from ..gaps import context_to_declare
from ..projector import Projector
from ..tensors import as_hf, packed
from .config import TEXT, TIED, config_of, family_named_in, language_keys, stored_keys
from .parts import in_whole_model, part_tensors
from .tower import given_tower, in_folder
from .whole import for_processor, whole_documents, whole_of

Finish = Callable[
    [Mapping[str, Tensor], Mapping[str, Values], Checkpoint, Request], list[OutputFile]
]
_NAMING = ("architectures", "model_type")


def _token_ids(checkpoint: Checkpoint) -> Values:
    vocabulary = checkpoint.vocabulary
    if vocabulary is None:
        return {}
    ends = vocabulary.end_ids if vocabulary.stops else vocabulary.eos
    return {"bos_token_id": vocabulary.bos, "eos_token_id": ends, "pad_token_id": vocabulary.pad}


def documents_of(
    config: Architecture, checkpoint: Checkpoint, request: Request
) -> dict[str, Values]:
    """The JSON files of a folder of this model alone, by their names."""
    source = checkpoint.metadata if checkpoint.format == "hf" else {}
    model = stored_keys(config, source.get(hf.CONFIG, {}))
    generation = dict(source.get(hf.GENERATION_CONFIG, {}))
    if isinstance(config, Embedder):
        generation = {}
        model |= {key: n for key, n in _token_ids(checkpoint).items() if type(n) is int}
    elif isinstance(config, Transformer):
        ids = _token_ids(checkpoint)
        model |= {TIED: OUTPUT not in checkpoint.tensors, **ids}
        if not generation:
            generation = hf.sampling_keys(checkpoint) | ids | suppression(checkpoint.vocabulary)
        generation |= ids
    documents = {hf.CONFIG: model, hf.GENERATION_CONFIG: generation}
    for name, values in config.hf_documents(checkpoint, request).items():
        documents[name] = documents.get(name, {}) | values
    return documents


def _whole_config(family: Family, whole: Mapping[str, Any], alone: Values) -> Values:
    """A multimodal config.json, with only those keys of the language model that have changed."""
    as_read = config_of(family, language_keys(family, whole, hf.CONFIG), {}, {})
    before = stored_keys(as_read, {})
    outer = {key: value for key, value in whole.items() if key not in quantised.KEYS}
    text = dict(whole[TEXT]) if whole.get(TEXT) else outer
    for key, value in alone.items():
        if key in _NAMING or (key in before and value == before[key]):
            continue
        is_section = isinstance(value, dict) and isinstance(text.get(key), dict)
        text[key] = text[key] | value if is_section else value
    return outer if text is outer else outer | {TEXT: text, TIED: alone[TIED]}


def wrapped_config(model_type: str, alone: Values) -> Values:
    text = {key: value for key, value in alone.items() if key != "architectures"}
    naming = {"architectures": alone["architectures"], "model_type": model_type}
    return naming | {TEXT: text, TIED: alone[TIED]}


def refuse_lost_settings(config: Architecture, document: Values, request: Request) -> None:
    reader = family_named_in(document) or type(config)
    keys = language_keys(reader, json.loads(to_json(document)), request.path)
    restored = config_of(reader, keys, {}, {})
    told = [
        name for name, setting in reader.settings.items() if setting.measured or setting.by_tensors
    ]
    restored = restored.changed(**{name: getattr(config, name) for name in told})
    refuse_losses(config, restored, request, "Choose gguf")


def _other_parts(checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = part_tensors(checkpoint)
    return {name: _in_floats(tensor) for name, tensor in tensors.items()}


def _in_floats(tensor: Tensor) -> Tensor:
    """One that an adapter changed keeps its base's type."""
    kind = tensor.storage
    if not (isinstance(kind, DecodedType) and kind.stands_for in (F16, BF16)):
        return as_floats(tensor) if kind.quantised or isinstance(kind, DecodedType) else tensor
    narrow = BF16 if kind.stands_for is BF16 else F16
    source = Computed(tensor.source.count, lambda *rows: narrow.encode(tensor.rows(*rows)))
    return Tensor(tensor.shape, narrow, source, tensor.source_name)


def _write_pair(
    projector: Projector,
    tensors: Mapping[str, Tensor],
    documents: Mapping[str, Values],
    model: Checkpoint,
    request: Request,
    finish: Finish,
) -> list[OutputFile]:
    tower = projector.config
    embedding = f"{whole_of(tower, model).language_prefix}embed_tokens."
    tensors = in_whole_model(families()[model.architecture or ""], tensors, [embedding])
    tensors |= {name: _in_floats(each) for name, each in in_folder(projector).items()}
    documents = {**documents, **whole_documents(tower, model, documents[hf.CONFIG])}
    files = finish(tensors, documents, model, request)
    return for_processor(files, tower, model.vocabulary) if model.vocabulary else files


def _write_embedder(config: Embedder, checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    """A class without a head has no prefix before its tensors."""
    checkpoint = embedders.for_folder(config, checkpoint)
    documents = documents_of(config, checkpoint, request)
    refuse_lost_settings(config, documents[hf.CONFIG], request)
    tensors = packed(config, checkpoint.tensors)
    if config.ranks:
        tensors = {config.saved_name(name): each for name, each in tensors.items()}
    else:
        tensors = {name.removeprefix(config.hf.prefix): each for name, each in tensors.items()}
    return hf.write_folder(tensors, documents, checkpoint, request)


def write(
    family: Family,
    checkpoint: Checkpoint,
    request: Request,
    pack: Callable[[Architecture, Mapping[str, Tensor]], dict[str, Tensor]] = packed,
    finish: Finish = hf.write_folder,
) -> list[OutputFile]:
    config = without_divisors(family.of(checkpoint), checkpoint.tensors, request)
    if isinstance(config, Embedder):
        return _write_embedder(config, checkpoint, request)
    whole = checkpoint.metadata.get(hf.CONFIG, {}) if checkpoint.format == "hf" else {}
    alone = checkpoint
    if TEXT in whole or "vision_config" in whole:  # such a config is not the language model's
        alone = replace(checkpoint, metadata={**checkpoint.metadata, hf.CONFIG: {}})
    documents = documents_of(config, alone, request)
    tensors = pack(config, checkpoint.tensors) | config.hf_tensors()

    if checkpoint.mmproj and request.keeps_parts:
        refuse_lost_settings(config, documents[hf.CONFIG], request)
        projector = given_tower(checkpoint, checkpoint.mmproj)
        return _write_pair(projector, tensors, documents, alone, request, finish)
    others = _other_parts(checkpoint) if request.keeps_parts else {}
    if others and checkpoint.origin:
        documents[hf.CONFIG] = _whole_config(family, whole, documents[hf.CONFIG])
        tensors = in_whole_model(family, tensors, checkpoint.origin.stored.tensors) | others
    else:
        checkpoint = alone
        context_to_declare(config, replace(request, to="hf"))
        if family.hf.whole_type:
            documents[hf.CONFIG] = wrapped_config(family.hf.whole_type, documents[hf.CONFIG])
            tensors = in_whole_model(family, tensors, ["model.language_model.embed_tokens."])
    refuse_lost_settings(config, documents[hf.CONFIG], request)
    return finish(tensors, documents, checkpoint, request)


def target(family: Family) -> Target | None:
    if not family.hf.model_types or family.hf.constants:
        return None
    types = PLAIN | {kind.name: kind for kind in family.hf.quantised.values()}
    return replace(
        hf.TARGET,
        write=partial(write, family),
        arrange=partial(as_hf, family),
        types=lambda *_: types,
    )
