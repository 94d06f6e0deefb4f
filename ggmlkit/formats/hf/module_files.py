"""The files of sentence-transformers' modules, in the layout that all its versions read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpoint import Tensor
from ..reading.documents import Document, to_json
from ..safetensors import write_tensors
from ..writing.output import OutputFile
from .modules import (
    ACTIVATIONS,
    LIBRARY,
    MODEL_SETTINGS,
    MODULES,
    POOLING_FLAGS,
    TEXT_SETTINGS,
    TOKENIZER_SETTINGS,
    Section,
)

DENSE = "dense."  # and its number come before the names of a Dense module's tensors
FILE_NAMES = (MODULES, MODEL_SETTINGS, TEXT_SETTINGS)
_OF_MODEL = (
    "prompts",
    "default_prompt_name",
    "truncate_dim",
    "similarity_fn_name",
    "activation_fn",
)


def _pooling(section: Section) -> dict[str, Any]:
    modes = list(section["pooling_mode"])
    settings: dict[str, Any] = {"word_embedding_dimension": section["width"]}
    if not section["include_prompt"]:
        settings["include_prompt"] = False
    if modes != [mode for mode in POOLING_FLAGS if mode in modes]:
        return settings | {"pooling_mode": modes}
    return settings | {flag: mode in modes for mode, flag in POOLING_FLAGS.items()}


def _steps(section: Section) -> list[tuple[str, dict[str, Any]]]:
    """Each module after the model, and its settings."""
    if section["ranks"]:
        return []
    steps = [("Pooling", _pooling(section))]
    width = section["width"] * len(section["pooling_mode"])
    dense = zip(section["out_features"], section["bias"], section["activation_function"])
    for size, bias, activation in dense:
        sizes = {"in_features": width, "out_features": size, "bias": bias}
        steps.append(("Dense", sizes | {"activation_function": ACTIVATIONS[activation]}))
        width = size
    return [*steps, ("Normalize", {})] if section["normalize"] else steps


def _text_settings(section: Section) -> dict[str, Any]:
    settings: dict[str, Any] = {"max_seq_length": section["max_seq_length"]}
    method = {"method": "forward", "method_output_name": "last_hidden_state"}
    output = "token_embeddings"
    if section["ranks"]:
        settings["transformer_task"] = "sequence-classification"
        method["method_output_name"] = "logits"
        output = "scores"
    if section["templated"]:
        settings["modality_config"] = {"text": method, "message": method | {"format": "flat"}}
        settings["module_output_name"] = output
    return settings


def module_files(folder: Path, section: Section, dense: Mapping[str, Tensor]) -> list[OutputFile]:
    model = {key: section[key] for key in _OF_MODEL if section[key] is not None}
    model["model_type"] = "CrossEncoder" if section["ranks"] else "SentenceTransformer"
    documents: dict[str, Any] = {MODEL_SETTINGS: model, TEXT_SETTINGS: _text_settings(section)}
    places = {"": "Transformer"}
    files = []
    for number, (kind, settings) in enumerate(_steps(section), 1):
        place = f"{number}_{kind}"
        places[place] = kind
        if settings:
            documents[f"{place}/config.json"] = settings
        if kind == "Dense":
            prefix = f"{DENSE}{number - 2}."
            own = {name.removeprefix(prefix): dense[name] for name in dense if prefix in name}
            files.append(write_tensors(folder / place / "model.safetensors", own))
    documents[MODULES] = [
        {"idx": number, "name": str(number), "path": place, "type": f"{LIBRARY}models.{kind}"}
        for number, (place, kind) in enumerate(places.items())
    ]
    return files + [OutputFile(folder / name, to_json(each)) for name, each in documents.items()]


def with_limit(file: OutputFile, section: Section) -> OutputFile:
    """transformers looks for it among the tokenizer's settings."""
    if file.path.name != TOKENIZER_SETTINGS:
        return file
    settings = dict(Document.parse(file.content.decode(), file.path).values)
    settings["model_max_length"] = section["max_seq_length"]
    settings["truncation_side"] = "left" if section["keeps_end"] else "right"
    return OutputFile(file.path, to_json(settings))
