"""Tensors between a folder's arrangement and ours, by a family's views and packings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.stacks import reshaped
from ..errors import DamagedError, UnsupportedError, listing
from ..models import Family
from ..nn import Architecture, Packing

Tensors = Mapping[str, Tensor]


def renamed(tensors: Tensors, names: Mapping[str, str]) -> dict[str, Tensor]:
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def viewed(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    """In our arrangement, and in the table's order, since folders put layer 10 before layer 2."""
    found = {}
    for name, row in config.table.items():
        if name in tensors:
            tensor = reshaped(tensors[name], row.shape) if row.hf_shape else tensors[name]
            found[name] = row.view.apply(tensor) if row.view else tensor
    return found


def arranged(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    """Under our names, and in a folder's arrangement."""
    found = {}
    for name, tensor in tensors.items():
        row = config.table[name]
        undone = row.view.undo(tensor) if row.view else tensor
        found[name] = reshaped(undone, row.hf_shape) if row.hf_shape else undone
    return found


def as_hf(family: Family, checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.replace(tensors=arranged(family.of(checkpoint), checkpoint.tensors))


def _fault(packing: Packing, tensors: Tensors) -> str | None:
    missing = [name for name in packing.theirs if name not in tensors]
    if missing:
        return f"it lacks {listing(missing)}"
    for name, shape in packing.theirs.items():
        tensor = tensors[name]
        has_right_type = tensor.type == "u8" if packing.quantised else tensor.storage.is_float
        if tensor.shape != shape:
            return f"{name} has shape {list(tensor.shape)}, not {list(shape)}"
        if not has_right_type:
            return f"{name} holds {tensor.type} values"
    return None


def _without_prefix(packing: Packing, prefix: str) -> Packing:
    theirs = {name.removeprefix(prefix): shape for name, shape in packing.theirs.items()}
    return replace(packing, theirs=theirs)


def _fitting(ways: Sequence[Packing], tensors: Tensors, origin: str) -> Packing:
    """Two ways may have the same names, and differ in their shapes."""
    for packing in ways:
        if not _fault(packing, tensors):
            return packing
    raise DamagedError(
        f"{origin} does not match its config.json: {_fault(ways[0], tensors)}. "
        "Take all from one save of the model."
    )


def unpacked(config: Architecture, tensors: Tensors, origin: str) -> dict[str, Tensor]:
    """What the packings hold comes under our names. The rest stays as it is."""
    left = dict(tensors)
    found: dict[str, Tensor] = {}
    is_headless = not any(name.startswith(config.hf.prefix) for name in tensors)
    ways: dict[str, list[Packing]] = defaultdict(list)
    for packing in config.packings():
        if is_headless:
            packing = _without_prefix(packing, config.hf.prefix)
        if any(name in left for name in packing.theirs):
            ways[packing.ours[0]].append(packing)
    for candidates in ways.values():
        packing = _fitting(candidates, left, origin)
        theirs = [left.pop(name) for name in packing.theirs]
        found.update(zip(packing.ours, packing.unpack(theirs), strict=True))
    return left | found


def _suits(packing: Packing, tensors: Tensors) -> bool:
    return all(
        name in tensors and tensors[name].storage.quantised == packing.quantised
        for name in packing.ours
    )


def packed(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    """All that a folder holds, under its names."""
    left = dict(tensors)
    found: dict[str, Tensor] = {}
    for packing in config.packings():
        if packing.pack and not packing.is_of_mlx and _suits(packing, left):
            ours = [left.pop(name) for name in packing.ours]
            found.update(zip(packing.theirs, packing.pack(ours), strict=True))
    misfits = [name for name, tensor in left.items() if tensor.storage.quantised]
    if misfits:
        kind = left[misfits[0]].type
        raise UnsupportedError(
            f"hf cannot hold {listing(misfits, 3)} in {kind}. Give --outtype bf16."
        )
    names = {name: config.table[name].hf for name in left}
    return {theirs: left[name] for name, theirs in names.items() if theirs} | found
