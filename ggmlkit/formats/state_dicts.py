"""Finding a model among a file's named tensors, under whatever a training script wrapped around it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..errors import DamagedError
from ..registry import Checkpoint, File, Tensor
from . import safetensors, torch
from .llama_names import EMBEDDING, OUTPUT

_CONTAINERS = re.compile(r"((model|state_dict|model_state_dict|module)/)*")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")
_BUFFERS = ("rope.freqs", "rotary_emb.inv_freq", "freqs_cos", "freqs_sin", "freqs_cis", "attention.mask")


class StateDict(NamedTuple):
    """A weight file as it is, and the plain values that it holds beside the tensors."""

    checkpoint: Checkpoint
    root: Mapping[str, object]

    def unwrapped(self, anchor: str | None = None) -> dict[str, Tensor]:
        """The tensors of the dict that holds `anchor`, or of the outermost one, less wrappers and buffers."""
        tensors = self.checkpoint.tensors
        splits = [(name[: name.rfind("/") + 1], _WRAPPERS.sub("", name.rpartition("/")[2])) for name in tensors]
        holders = [path for path, name in splits if anchor in (None, name) and _CONTAINERS.fullmatch(path)]
        holder = min(holders, key=len, default=None)
        return {
            name: tensor
            for (path, name), tensor in zip(splits, tensors.values())
            if path == holder and not name.endswith(_BUFFERS)
        }


def sniff(file: File) -> bool:
    return torch.sniff(file) or safetensors.sniff(file)


def read(file: File) -> StateDict:
    if safetensors.sniff(file):
        tensors = safetensors.read_tensors(file)
        return StateDict(Checkpoint("safetensors", None, {}, tensors, files=file.paths, description="safetensors"), {})
    if not torch.sniff(file):
        file.require(32, "the header")
        raise file.damaged("it is neither a safetensors nor a torch file")
    saved = torch.read_saved(file)
    checkpoint = Checkpoint(
        "torch", None, {}, saved.tensors,
        notes=saved.notes, files=file.paths, description=saved.description, checks=saved.checks,
    )  # fmt: skip
    return StateDict(checkpoint, saved.root if isinstance(saved.root, dict) else {})


def merged(shards: list[StateDict]) -> Checkpoint:
    """The files, notes and checks of all shards; the caller supplies the rest."""
    parts = [shard.checkpoint for shard in shards]
    return replace(
        parts[0],
        files=tuple(path for part in parts for path in part.files),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        checks=tuple(check for part in parts for check in part.checks),
    )


def tied_if_shared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Torch saves tied weights as one storage under two names."""
    shared = OUTPUT in tensors and EMBEDDING in tensors and tensors[OUTPUT].source is tensors[EMBEDDING].source
    return {name: tensor for name, tensor in tensors.items() if not (shared and name == OUTPUT)}


def dimension(tensors: Mapping[str, Tensor], name: str, axis: int, origin: object) -> int:
    if name not in tensors or len(tensors[name].shape) <= axis:
        raise DamagedError(f"{origin} lacks the matrix {name}. Download it again.")
    return tensors[name].shape[axis]
