"""The general.* keys of a folder that has a model card, by the gguf package's own rules."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...errors import Error
from .. import adapter_files, hf, trainer
from ..reading.plain_text import read_text

CARD = "README.md"
LONGEST_HEADER = 1 << 18
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_LISTS = (
    "tags",
    "language",
    "languages",
    "pipeline_tag",
    "base_model",
    "base_models",
    "dataset",
    "datasets",
)


def _home(weights: Path) -> tuple[Path | None, str]:
    """The card beside a folder's weights or above a trainer's checkpoint, and the name that the
    model goes by.
    """
    folder = weights.absolute().parent
    folders = [folder, folder.parent] if trainer.CHECKPOINT.fullmatch(folder.name) else [folder]
    is_from_hub = folders[-1].parent.name == "snapshots"
    name = folders[-1].parents[1].name.rpartition("--")[2] if is_from_hub else folders[-1].name
    return next((each / CARD for each in folders if (each / CARD).is_file()), None), name


def _header(path: Path) -> dict[str, Any]:
    """Text and lists of text.

    YAML's own types would make a number of a version, and false of Norwegian's `no`.
    """
    import yaml

    found = _HEADER.match(read_text(path).replace("\r\n", "\n")[:LONGEST_HEADER])
    try:
        values = yaml.load(found[1].replace("\t", "  "), yaml.BaseLoader) if found else None
    except (yaml.YAMLError, RecursionError) as error:
        raise Error(
            f"the header of {path} is not valid YAML ({getattr(error, 'problem', None)})."
        ) from None
    header: dict[str, Any] = {}
    for key, value in values.items() if isinstance(values, dict) else ():
        items = [
            item
            for item in (value if isinstance(value, list) else [value])
            if isinstance(item, str)
        ]
        items = [item for item in items if item not in ("", "null", "~")]
        if items:
            header[key] = items if key in _LISTS else ",".join(items)
    return header


def card_keys(
    source: Checkpoint, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], list[str]]:
    """The keys, and warnings. A card that cannot be read stops nothing."""
    is_folder = source.format == "hf" or adapter_files.CONFIG in source.metadata
    path, name = _home(source.files[0]) if is_folder and source.files else (None, "")
    if path is None:
        return {}, []
    try:
        header = _header(path)
    except Error as error:
        return {}, [f"the model card is not used: {error}"]
    import gguf

    writer = gguf.GGUFWriter(None, "")
    config = source.metadata.get(hf.CONFIG, {})
    origin = {
        key: value
        for key, value in config.items()
        if key == "_name_or_path" and isinstance(value, str)
    }
    total = sum(tensor.size for tensor in tensors.values())
    stacks = [tensor for name, tensor in tensors.items() if name.endswith("_exps.weight")]
    experts = stacks[0].shape[0] if stacks else 0
    in_experts = sum(stack.size for stack in stacks)
    is_model = source.format == "hf"
    found = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), header, origin, Path(name), total if is_model else -total
    )
    found.name = found.name or name
    if is_model and not found.size_label:
        found.size_label = gguf.size_label(
            total, total - in_experts, in_experts // max(experts, 1), experts
        )
    found.set_gguf_meta_model(writer)
    keys = {
        key: field.value
        for key, field in writer.kv_data[0].items()
        if key != "general.architecture"
    }
    return {"general.type": "model"} | {
        key: np.uint32(value) if type(value) is int else value for key, value in keys.items()
    }, []
