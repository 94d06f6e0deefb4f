"""A folder's tensors through its family's packings, in both directions."""

from collections.abc import Mapping
from dataclasses import replace

from ...errors import DamagedError, UnsupportedError, listing
from ...registry import Tensor
from ..base import Architecture, Packing


def _fault(packing: Packing, tensors: Mapping[str, Tensor]) -> str | None:
    if missing := [name for name in packing.theirs if name not in tensors]:
        return f"it lacks {listing(missing)}"
    for name, shape in packing.theirs.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            return f"{name} has shape {list(tensor.shape)}, not {list(shape)}"
        if tensor.type != "u8" if packing.quantised else not tensor.storage.is_float:
            return f"{name} holds {tensor.type} values"
    return None


def unpacked(config: Architecture, tensors: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """What the packings hold comes under our names. The rest stays as it is."""
    left, found = dict(tensors), dict[str, Tensor]()
    prefix = config.hf_prefix if not any(name.startswith(config.hf_prefix) for name in tensors) else ""
    for packing in config.hf_packings():
        packing = replace(packing, theirs={name.removeprefix(prefix): size for name, size in packing.theirs.items()})
        if left.keys().isdisjoint(packing.theirs) or packing.ours[0] in found:
            continue
        if fault := _fault(packing, left):
            raise DamagedError(f"{origin} does not match its config.json: {fault}. Take all from one download.")
        found.update(zip(packing.ours, packing.unpack([left.pop(name) for name in packing.theirs]), strict=True))
    return left | found


def packed(config: Architecture, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All that a folder holds, under its names."""
    left, found = dict(tensors), dict[str, Tensor]()
    for packing in config.hf_packings():
        if packing.pack and all(
            name in left and left[name].storage.quantised == packing.quantised for name in packing.ours
        ):
            found.update(zip(packing.theirs, packing.pack([left.pop(name) for name in packing.ours]), strict=True))
    if misfits := [name for name, tensor in left.items() if tensor.storage.quantised]:
        raise UnsupportedError(f"hf cannot hold {listing(misfits, 3)} in {left[misfits[0]].type}. Give --outtype bf16.")
    return {theirs: tensor for name, tensor in left.items() if (theirs := config.table[name].hf)} | found
