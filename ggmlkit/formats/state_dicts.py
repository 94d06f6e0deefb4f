"""Torch and safetensors files as named tensors, and the model among whatever a training script
wrapped around it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..checkpoint import Checkpoint, File, Tensor
from ..errors import DamagedError, UnsupportedError, UsageError
from ..quant import PLAIN
from . import safetensors, torch
from .writing.output import OutputFile
from .writing.target import Request, Target

_CONTAINERS = re.compile(r"((model|state_dict|model_state_dict|module)/)*")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")
_BUFFERS = (
    "rope.freqs",
    "rotary_emb.inv_freq",
    "freqs_cos",
    "freqs_sin",
    "freqs_cis",
    "attention.mask",
)


def sniff(file: File) -> bool:
    return torch.sniff(file) or safetensors.sniff(file)


def read(file: File) -> Checkpoint:
    """The metadata are the plain values that a torch file holds beside its tensors."""
    if safetensors.sniff(file):
        tensors, header = safetensors.read_tensors(file)
        found = Checkpoint(
            "safetensors", None, {}, tensors, files=file.paths, description="safetensors"
        )
        return replace(
            found, metadata={safetensors.METADATA: header} if header else {}, canonical=False
        )
    if not torch.sniff(file):
        file.require(32, "the header")
        raise file.damaged("it is neither a safetensors nor a torch file")
    saved = torch.read_saved(file)
    return Checkpoint(
        "torch", None, {}, saved.tensors,
        notes=saved.notes, files=file.paths, description=saved.description, checks=saved.checks,
        metadata=saved.root if isinstance(saved.root, dict) else {}, canonical=False,
    )  # fmt: skip


def header_of(state: Checkpoint) -> dict[str, Mapping[str, str]]:
    """The part of its metadata that a safetensors header gave."""
    header = None
    if state.format in ("safetensors", "hf"):
        header = state.metadata.get(safetensors.METADATA)
    return {safetensors.METADATA: header} if header else {}


def unwrapped(tensors: Mapping[str, Tensor], anchor: str | None = None) -> dict[str, Tensor]:
    """The tensors of the dict that holds `anchor`, or of the outermost one, less wrappers and
    buffers.
    """
    dicts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        path, slash, name = key.rpartition("/")
        if _CONTAINERS.fullmatch(path + slash):
            dicts.setdefault(path, {})[_WRAPPERS.sub("", name)] = tensor
    holders = [path for path, held in dicts.items() if anchor is None or anchor in held]
    held = dicts[min(holders, key=len)] if holders else {}
    return {name: tensor for name, tensor in held.items() if not name.endswith(_BUFFERS)}


def needs_beside(what: str) -> str:
    return f"if this is a whole model, it needs {what} beside it to be run or converted."


def merged(shards: Sequence[Checkpoint]) -> Checkpoint:
    """The files, notes and checks of all shards; the caller supplies the rest."""
    return replace(
        shards[0],
        files=tuple(path for shard in shards for path in shard.files),
        notes=tuple(dict.fromkeys(note for shard in shards for note in shard.notes)),
        checks=tuple(check for shard in shards for check in shard.checks),
    )


def as_named(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors of a model that is only copied, under the names that its file gave them."""
    if not checkpoint.canonical:
        return dict(checkpoint.tensors)
    names = [tensor.source_name or name for name, tensor in checkpoint.tensors.items()]
    return dict(
        zip(names if checkpoint.architecture else checkpoint.tensors, checkpoint.tensors.values())
    )


def dimension(tensors: Mapping[str, Tensor], name: str, axis: int, origin: object) -> int:
    if name in tensors and not tensors[name].size:
        raise DamagedError(
            f"{origin}: {tensors[name].source_name or name} is empty, as when a sharded training "
            "run saves only its own part. Gather the weights, and save the model again."
        )
    if name not in tensors or len(tensors[name].shape) <= axis:
        raise DamagedError(f"{origin} lacks the matrix {name}. Take a sound copy.")
    return tensors[name].shape[axis]


def _copy_to_torch(checkpoint: Checkpoint, request: Request) -> list[OutputFile]:
    refuse_shards(request)
    packed = [name for name, tensor in checkpoint.tensors.items() if tensor.storage.quantised]
    if packed:
        raise UnsupportedError(
            f"ggmlkit writes no {checkpoint.tensors[packed[0]].type} to torch files. Choose hf."
        )
    if checkpoint.config:
        request.warn("only the tensors are written, without a config or a tokenizer.")
    path = request.path if is_one_file(request) else request.path / "model.pt"
    return [torch.write_saved(path, as_named(checkpoint))]


def is_one_file(request: Request) -> bool:
    return request.path.suffix in (".pt", ".pth")


def refuse_shards(request: Request) -> None:
    if (request.parts or 1) > 1:
        raise UsageError("only a Meta folder has torch shards. Leave out --parts.")


TORCH_TARGET = Target(
    _copy_to_torch,
    lambda checkpoint, request: PLAIN,
    copies_from=frozenset({"torch", "safetensors", "hf"}),
    options=frozenset({"parts"}),
    f32_vectors=False,
)
