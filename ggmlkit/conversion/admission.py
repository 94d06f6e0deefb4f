"""Which writer takes a model, and what of the model it is given."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import adapters, architectures, formats
from ..errors import Error, UnsupportedError, UsageError
from ..formats.gguf.write import copy
from ..formats.legacy.records import ERAS
from ..formats.writing.target import OPTIONS, Request, Target
from ..registry import Checkpoint
from ..registry.names import EMBEDDING, OUTPUT

_BY_SUFFIX = {".gguf": "gguf", ".pt": "torch", ".pth": "torch", ".model": "tokenizer.model"}
_RANGES = {"parts": range(1, 100), "group_size": range(1, 1 << 16), "quantisation_version": range(len(ERAS))}


def format_name(to: str | None, out: Path, checkpoint: Checkpoint) -> str:
    alone = f"tokenizer{out.suffix}" if not checkpoint.tensors or out.stem == "tokenizer" else None
    name = to.lower() if to else _BY_SUFFIX.get(out.suffix.lower(), alone)
    if name is None or name not in architectures.FORMATS:
        cause = f"there is no format {to}" if to else f"the name {out} does not settle the format"
        raise UsageError(f"{cause}. Give --to with one of: {', '.join(architectures.FORMATS)}.")
    return "tokenizer.bin" if name.startswith("llama2c") and not checkpoint.tensors else name


def admit(checkpoint: Checkpoint, request: Request) -> tuple[Checkpoint, Target]:
    checkpoint, target = _choose(checkpoint, request)
    checkpoint.require_known_types("convert")
    is_copy = target is formats.TARGETS["gguf"]
    if is_copy and request.edits_keys and architectures.family_of(architectures.canonical_if_sound(checkpoint)):
        target = replace(target, write=partial(copy, meaning=architectures.meaning_of_keys))
    _check_options(target, request)
    if not checkpoint.tensors:
        return checkpoint, target
    if checkpoint.tokenizer_fault and not request.lossy:
        raise Error(f"{checkpoint.tokenizer_fault} Or pass --lossy to convert without a tokenizer.")
    if not architectures.runs(checkpoint):
        return checkpoint, target
    if checkpoint.vocabulary is None:
        request.warn("the model has no tokenizer, so the result cannot read or write text. Name one with --tokenizer.")
    return _with_output_for(target, checkpoint, request), target


def _choose(checkpoint: Checkpoint, request: Request) -> tuple[Checkpoint, Target]:
    """Within its own format a model is copied, with every key and tensor, unless it has to be translated."""
    plain = formats.TARGETS.get(request.to)
    can_copy = plain is not None and checkpoint.format in plain.copies_from
    if plain and (not plain.holds_weights or (request.to == "gguf" and not checkpoint.tensors and not can_copy)):
        if request.to == "gguf":
            adapters.refuse_alone(checkpoint, request.path)
        ours = architectures.canonical_if_sound(checkpoint)
        ours.require_vocabulary()
        return replace(ours, tensors={}), plain
    is_retyped = request.outtype and architectures.is_quantised_folder(checkpoint)  # which a copy could not do
    if plain and can_copy and not (checkpoint.canonical or checkpoint.overrides or is_retyped):
        return checkpoint, plain
    ours = architectures.canonical(checkpoint)
    if plain and can_copy and architectures.family_of(ours) is None:
        return checkpoint, plain
    adapters.refuse_alone(ours, request.path)
    family, ours = architectures.require_canonical(ours, "convert")
    targets = architectures.targets_of(family)
    if request.to not in targets:
        raise UnsupportedError(
            f"{checkpoint.name} holds the architecture {ours.architecture}, which cannot be written as {request.to}. "
            f"It can become: {', '.join(targets)}."
        )
    family.of_whole(ours, "convert")
    return ours, targets[request.to]


def _check_options(target: Target, request: Request) -> None:
    for option in OPTIONS:
        value, flag = getattr(request, option), "--" + option.replace("_", "-")
        if isinstance(value, int) and value not in _RANGES[option]:
            raise UsageError(f"{flag} cannot be {value}. Give another value.")
        if value not in (None, {}, ()) and option not in target.options and (option, value) != ("parts", 1):
            takers = dict.fromkeys(name for name, other in architectures.all_targets() if option in other.options)
            where = (
                f"this model in {request.to}" if request.to in takers else f"{request.to}, only to {', '.join(takers)}"
            )
            raise UsageError(f"{flag} does not apply to {where}. Leave it out.")


def _with_output_for(target: Target, checkpoint: Checkpoint, request: Request) -> Checkpoint:
    tensors = checkpoint.tensors
    if target.output == "always" and OUTPUT not in tensors:
        request.warn(f"{request.to} cannot tie the output to the embedding, so that matrix is stored twice.")
        return checkpoint.replace(tensors={OUTPUT: replace(tensors[EMBEDDING])})
    if target.output == "never" and OUTPUT in tensors:
        if not tensors[OUTPUT].same_bytes(tensors[EMBEDDING]):
            request.cannot_store(
                f"an output matrix of {checkpoint.architecture} that is not the embedding", "Choose hf"
            )
        return checkpoint.replace(tensors={OUTPUT: None})
    return checkpoint
