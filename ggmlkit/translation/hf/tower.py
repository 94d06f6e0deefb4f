"""A folder's vision tower: config.json and the processor's settings, to a `Tower` and back."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.stacks import as_floats, rearranged
from ...errors import UnsupportedError
from ...formats import hf
from ...formats.reading.documents import Document
from ...models import families
from ...nn import Keys, SettingError
from ...nn.tower import PROCESSOR, VISION, Tower
from .. import mmproj
from ..config import draft, judge_unread, matches, measure
from ..projector import Projector, checked, require_supported
from ..tensors import arranged, packed, unpacked, viewed
from .config import HARMLESS, TEXT, expect_fixed, locate
from .parts import bare_name, is_of_vision, part_tensors, tower_of

PROCESSOR_FILE = "processor_config.json"
PICTURES_FILE = "preprocessor_config.json"
NO_SETTINGS = f"it has no {PICTURES_FILE}, so pictures are prepared as for the published models."


def has_processor(model: Checkpoint) -> bool:
    return any(model.files[0].with_name(name).exists() for name in (PROCESSOR_FILE, PICTURES_FILE))


def _picture_settings(folder: Path) -> Mapping[str, object]:
    nested = Document.read(folder / PROCESSOR_FILE, optional=True).section(PROCESSOR)
    return nested.values or Document.read(folder / PICTURES_FILE, optional=True).values


def _with_colours_first(tensor: Tensor) -> Tensor:
    """MLX has them last in the kernel for patches."""
    shape = tensor.shape
    if len(shape) < 4 or shape[1] == 3 or shape[-1] != 3:
        return tensor
    return rearranged([tensor], (shape[0], 3, *shape[1:-1]), lambda x: np.moveaxis(x, -1, 1))


def _under_our_names(
    config: Tower, tensors: Mapping[str, Tensor], origin: str
) -> dict[str, Tensor]:
    """Still in the folder's arrangement."""
    ours = {row.hf: name for name, row in config.table.items() if row.hf}
    known = [*ours, *(name for packing in config.packings() for name in packing.theirs)]
    usual = {bare_name(name): name for name in known}
    found = {}
    for name, tensor in tensors.items():
        for other, own in config.hf.renames.items():
            name = name.replace(other, own)
        if not matches(name, config.hf.buffers):
            found[usual.get(bare_name(name), name)] = _with_colours_first(tensor)
    return {ours.get(name, name): each for name, each in unpacked(config, found, origin).items()}


def _config(tower: type[Tower], keys: Keys, model: Checkpoint) -> Tower:
    implied = tower.implied_by(model)
    stated = {name: tower.settings[name].hf or "" for name in implied}
    unstated = {name: implied[name] for name, path in stated.items() if not _has(keys, path)}
    config = draft(tower, partial(locate, keys), unstated | tower.before_hf(keys), hf.CONFIG)
    return config.changed(**config.from_hf(keys, {}))


def _has(keys: Keys, path: str) -> bool:
    holder, key = keys.locate(path)
    return key in holder


def _judge(tower: type[Tower], keys: Keys, model: Checkpoint) -> None:
    expect_fixed(keys, tower.hf.fixed)
    others = [key for key in keys.values if key not in (VISION, PROCESSOR)]  # the language model's
    harmless = (*HARMLESS, *tower.hf.harmless, f"{TEXT}.*")
    keys.pass_over(others)
    judge_unread(keys, harmless, model.ignored_keys)


def _vision_tensors(model: Checkpoint) -> dict[str, Tensor]:
    family = families()[model.architecture or ""]
    return {name: each for name, each in part_tensors(model).items() if is_of_vision(family, name)}


def read_tower(model: Checkpoint) -> Projector | None:
    """That of a canonical checkpoint's own folder."""
    stored = _vision_tensors(model)
    if not stored:
        return None
    whole = model.metadata[hf.CONFIG]
    folder = model.files[0].parent
    name = f"the vision tower of {folder}"
    tower = tower_of(whole)
    if tower is None:
        raise UnsupportedError(
            f"ggmlkit does not know {name}, which is {whole.get('model_type')}'s."
        )
    settings = _picture_settings(folder)
    keys = Keys({**whole, PROCESSOR: settings}, f"{folder / hf.CONFIG} or its processor's settings")
    keys.notes += [] if settings else [NO_SETTINGS]
    try:
        config = _config(tower, keys, model)
        tensors = _under_our_names(config, stored, name)
        config = config.changed(**measure(tower, tensors, name, partial(locate, keys)))
    except SettingError as error:
        raise UnsupportedError(f"{name} is not plain {tower.name}: {error.cause}.") from None
    _judge(tower, keys, model)
    require_supported(config, tensors, keys, name)
    is_arranged = not config.table.mismatch(tensors, as_hf=True)
    return checked(config, viewed(config, tensors) if is_arranged else tensors, keys, name, model)


def in_folder(projector: Projector) -> dict[str, Tensor]:
    """Its tensors, under a folder's names and in its arrangement."""
    tensors = {
        name: as_floats(tensor) if tensor.storage.quantised else tensor
        for name, tensor in projector.tensors.items()
    }
    return packed(projector.config, arranged(projector.config, tensors))


def given_tower(model: Checkpoint, stored: Checkpoint) -> Projector:
    """That of an mmproj, with the changes of the model's adapters."""
    projector = mmproj.read(stored, model)
    if not (model.lineage and model.lineage.towers):
        return projector
    config = projector.config
    changed = {**in_folder(projector), **model.lineage.towers}
    tensors = viewed(config, _under_our_names(config, changed, projector.name))
    return replace(projector, tensors={**projector.tensors, **tensors})
