"""Any adapter's changes, under the names that its base's table has."""

from collections.abc import Callable
from dataclasses import replace

from ..checkpoint import Checkpoint
from ..errors import DamagedError, Error
from ..formats import adapter_files
from ..nn import Architecture
from ..translation.config import matches
from . import llama_cpp, mlx, peft
from .changes import Adapter, Change, LowRank, Offset, misfit
from .places import Places


def _reader(stored: Checkpoint) -> Callable[[Checkpoint, Places], Adapter]:
    if not adapter_files.is_adapter(stored):
        if adapter_files.has_lora_tensors(stored):
            raise Error(
                f"{stored.name} needs its {adapter_files.CONFIG}, which has its scale. "
                "Put that beside it."
            )
        raise Error(
            f"{stored.name} is no adapter. Give PEFT's or mlx-lm's folder, an adapter GGUF, or a "
            "ggla file."
        )
    if stored.format in ("gguf", "ggla"):
        return llama_cpp.read_gguf if stored.format == "gguf" else llama_cpp.read_ggla
    return mlx.read if "lora_parameters" in stored.metadata[adapter_files.CONFIG] else peft.read


def _is_scalable(change: Change) -> bool:
    return isinstance(change, Offset) or (isinstance(change, LowRank) and change.magnitudes is None)


def read(stored: Checkpoint, config: Architecture, scale: float) -> Adapter:
    """As in PEFT, the scale multiplies the low-rank products alone."""
    reader = _reader(stored)
    if not stored.tensors:
        raise DamagedError(
            f"{stored.name} holds no tensors, so nothing was saved of the training. Save it again."
        )
    for name, tensor in stored.tensors.items():
        if not tensor.storage.is_float:
            raise DamagedError(
                f"{stored.name}: {name:.200} holds {tensor.type} values, not weights. "
                "Save it again."
            )
    adapter = reader(stored, Places(config))
    places = Places(config, canonical=adapter.canonical)
    notes = list(adapter.notes)
    changes = list[Change]()
    of_towers = list[Change]()
    for change in adapter.changes:
        if isinstance(change, LowRank | Offset):
            change = replace(change, scale=change.scale * scale)
        target = places.spelled(change.target)
        if target is None:
            of_towers.append(change)
        elif target in places:
            changes.append(replace(change, target=target))
        elif not matches(target, config.hf.idle):
            cause = f"is for {change.target:.200}, which {config.name} does not have"
            raise misfit(stored, change.key, cause)
    if scale != 1 and not all(map(_is_scalable, changes)):
        notes.append(
            f"the scale {scale:g} is on the low-rank products. "
            "Saved tensors and DoRA's magnitudes apply whole."
        )
    return replace(adapter, changes=changes, notes=notes, of_towers=of_towers)
