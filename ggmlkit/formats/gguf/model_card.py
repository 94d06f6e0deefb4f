"""The general.* keys that say what a model is, by the gguf package's own rules for a card."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.checkpoint import Lineage
from ...errors import Error
from .. import cards, hf

NAME = "general.name"
PHI3 = re.compile("(?i)phi-?3")  # llama.cpp tokenises otherwise for a model of such a name
# What holds for a model, and not for its fine-tunes.
_OWN = re.compile(
    r"general\.(name|basename|finetune|version|author|organization|description|quantized_by"
    r"|url|doi|uuid|repo_url|tags|(source|base_model|dataset)\..*)"
)


def _origin(source: Checkpoint, header: Mapping[str, Any]) -> dict[str, str]:
    """A fine-tune's config still has the name under which its base was loaded."""
    name = source.metadata.get(hf.CONFIG, {}).get("_name_or_path")
    bases = [Path(base).name for base in header.get("base_model", [])]
    return {"_name_or_path": name} if isinstance(name, str) and Path(name).name not in bases else {}


def _size_label(tensors: Mapping[str, Tensor]) -> str:
    import gguf

    total = sum(tensor.size for tensor in tensors.values())
    stacks = [tensor for name, tensor in tensors.items() if name.endswith("_exps.weight")]
    experts = stacks[0].shape[0] if stacks else 0
    in_experts = sum(stack.size for stack in stacks)
    return gguf.size_label(total, total - in_experts, in_experts // max(experts, 1), experts)


def _keys(
    source: Checkpoint, header: dict[str, Any], name: str, tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    import gguf

    total = sum(tensor.size for tensor in tensors.values())
    is_model = source.format == "hf"
    found = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), header, _origin(source, header), Path(name), total if is_model else -total
    )
    found.name = found.name or name
    if is_model and not found.size_label:
        found.size_label = _size_label(tensors)
    writer = gguf.GGUFWriter(None, "")
    found.set_gguf_meta_model(writer)
    keys: dict[str, Any] = {"general.type": "model"}
    for key, field in writer.kv_data[0].items():
        if key != "general.architecture":
            keys[key] = np.uint32(field.value) if type(field.value) is int else field.value
    return keys


def card_keys(
    source: Checkpoint, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], list[str]]:
    """The keys, and warnings. A card that cannot be read stops nothing."""
    path, name = cards.home(source)
    if path is None:
        return {}, []
    try:
        return _keys(source, cards.header(path), name, tensors), []
    except Error as error:
        return {}, [f"the model card is not used: {error}"]


def as_fine_tune(keys: Mapping[str, Any], lineage: Lineage) -> dict[str, Any]:
    """A base's keys, with its fine-tune's name and lineage in place of its own."""
    adapter = lineage.adapters[-1]
    own, _ = card_keys(adapter, adapter.tensors)
    own = {
        key: value
        for key, value in own.items()
        if key.startswith(("general.license", "general.dataset", NAME))
    }
    if NAME not in own or len(lineage.adapters) > 1:
        own[NAME] = cards.fine_tune_name(lineage)
    if PHI3.search(str(keys.get(NAME, ""))) and not PHI3.search(own[NAME]):
        own[NAME] += " (Phi-3)"
    base = cards.base_name(lineage)
    owner, _, name = base.rpartition("/")
    own |= {"general.base_model.count": 1, "general.base_model.0.name": name}
    if cards.HUB_NAME.fullmatch(base):
        own["general.base_model.0.organization"] = owner
        own["general.base_model.0.repo_url"] = cards.HUB + base
    return {key: value for key, value in keys.items() if not _OWN.fullmatch(key)} | own
