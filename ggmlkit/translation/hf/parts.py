"""A multimodal folder: which tensors are the language model's, and which another part's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...checkpoint import Checkpoint, Tensor
from ...formats import quantised, state_dicts
from ...formats.hf import CONFIG
from ...formats.reading.documents import Document
from ...models import Family, towers
from ...nn import Part
from ...nn.tower import Tower
from .config import family_of

_LANGUAGE_MODEL = re.compile(r"(model\.)?(language|text)_model\.(model\.)?")
_WRAPPERS = re.compile(r"((model|language_model)\.)*")


def module_of(name: str) -> str:
    """`visual` for `model.visual.blocks.0.norm1.weight`."""
    return _WRAPPERS.sub("", name, 1).partition(".")[0]


def bare_name(name: str) -> str:
    """Versions of transformers nest one tower in more or fewer wrappers."""
    return re.sub(r"\b(model|vision_model)\.", "", name)


def tower_of(whole: Mapping[str, Any]) -> type[Tower] | None:
    """That of a config.json's model, if ggmlkit knows it."""
    for tower in towers().values():
        if any(each.model_type == whole.get("model_type") for each in tower.wholes):
            return tower
    return None


def part_of(family: Family, name: str) -> Part | None:
    """None for the language model."""
    return next((part for part in family.parts if module_of(name) in part.hf_modules), None)


def is_of_vision(family: Family, name: str) -> bool:
    part = part_of(family, name)
    return part is not None and part.name == "vision"


def language_name(family: Family, name: str) -> str:
    """What a folder of the language model alone would call one of its tensors."""
    wrapper = _LANGUAGE_MODEL.match(name)
    if wrapper:
        rest = name[wrapper.end() :]
        name = rest if rest.startswith("lm_head.") else family.hf.prefix + rest
    for other, usual in family.hf.renames.items():
        name = name.replace(other, usual)
    return name


def part_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Those that a canonical checkpoint's folder has beside it, under the folder's names."""
    if checkpoint.format != "hf" or checkpoint.origin is None:
        return {}
    stored = checkpoint.origin.stored
    family = family_of(stored)
    if family is None or not family.parts:
        return {}
    tensors = state_dicts.unwrapped(stored.tensors)
    settings = quantised.settings_of(Document(checkpoint.metadata[CONFIG], CONFIG))
    if settings:
        tensors = quantised.read(tensors, settings, stored.readings).tensors
    own = {name: tensor for name, tensor in tensors.items() if part_of(family, name)}
    return {**own, **checkpoint.lineage.towers} if checkpoint.lineage else own


def in_whole_model(
    family: Family, tensors: Mapping[str, Tensor], stored_names: Iterable[str]
) -> dict[str, Tensor]:
    """The language model's tensors, where the source folder had them."""
    names = (name for name in stored_names if "embed_tokens." in name and not part_of(family, name))
    prefix = next(names, family.hf.prefix).partition("embed_tokens.")[0]
    outer = "language_model." if prefix.startswith("language_model.") else ""
    placed = {}
    for name, tensor in tensors.items():
        if name.startswith(family.hf.prefix):
            placed[prefix + name.removeprefix(family.hf.prefix)] = tensor
        else:
            placed[outer + name] = tensor
    return placed
