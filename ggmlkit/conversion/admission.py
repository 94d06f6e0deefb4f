"""Which writer takes a model, and what of the model it is given."""

from dataclasses import replace
from pathlib import Path

from .. import adapters, formats, translation
from ..checkpoint import Checkpoint
from ..checkpoint.names import EMBEDDING, OUTPUT
from ..errors import Error, UnsupportedError, UsageError, listing
from ..formats.hf.modules import modules_of
from ..formats.legacy.records import ERAS
from ..formats.writing.target import OPTIONS, Request, Target

DRAFTS = "prediction_layers"

_BY_SUFFIX = {".gguf": "gguf", ".pt": "torch", ".pth": "torch", ".model": "tokenizer.model"}
_RANGES = {
    "parts": range(1, 100),
    "group_size": range(1, 1 << 16),
    "quantisation_version": range(len(ERAS)),
}


def format_name(to: str | None, out: Path, checkpoint: Checkpoint) -> str:
    name = to.lower() if to else _BY_SUFFIX.get(out.suffix.lower())
    if name is None and (out.stem == "tokenizer" or not checkpoint.tensors):
        name = f"tokenizer{out.suffix}"
    if name is None or name not in translation.FORMATS:
        cause = f"there is no format {to}" if to else f"the name {out} does not settle the format"
        raise UsageError(f"{cause}. Give --to with one of: {', '.join(translation.FORMATS)}.")
    if name.startswith("llama2c") and not checkpoint.tensors:
        return "tokenizer.bin"
    return name


def _without_unwanted_drafts(model: Checkpoint, request: Request) -> Checkpoint:
    """Plain decoding never runs them, and older versions of llama.cpp do not load them."""
    family = translation.family_of(model)
    count = model.config.get(DRAFTS)
    if not (family and count):
        return model
    is_new_gguf = request.to == "gguf" and model.format != "gguf"
    is_wanted = family.gguf.keeps_drafts or DRAFTS in model.overrides
    if request.to != "mlx" and (is_wanted or not is_new_gguf):
        return model
    table = family.of(model).changed(**{DRAFTS: 0}).table
    tensors = {name: tensor for name, tensor in model.tensors.items() if name in table}
    model = replace(model, tensors=tensors, config={**model.config, DRAFTS: 0})
    if request.to == "mlx":
        return model.noting("mlx-lm has no place for the draft layers, so they are left out.")
    return model.noting(
        f"the GGUF leaves out the draft layers, which plain decoding never runs. "
        f"To keep them for speculative decoding, give --set {DRAFTS}={count}."
    )


def _refuse_lost_modules(checkpoint: Checkpoint, request: Request) -> None:
    modules = modules_of(checkpoint.files[0].parent)[1:] if checkpoint.files else []
    if modules:
        kinds = listing(module.kind for module in modules)
        request.cannot_store(
            f"the pooling that makes this model an embedder ({kinds})", "Choose hf"
        )


def admit(checkpoint: Checkpoint, request: Request, *, may_copy: bool) -> tuple[Checkpoint, Target]:
    """What to write, and its writer."""
    checkpoint, target = _choose(checkpoint, request, may_copy)
    checkpoint.require_known_types("convert")
    _check_options(target, request)
    if not checkpoint.tensors:
        return checkpoint, target
    if request.to != "hf" and checkpoint.format == "hf" and not translation.embedder_of(checkpoint):
        _refuse_lost_modules(checkpoint, request)
    if checkpoint.tokenizer_fault and not request.lossy:
        raise Error(f"{checkpoint.tokenizer_fault} Or pass --lossy to convert without a tokenizer.")
    if not translation.runs(checkpoint):
        return checkpoint, target
    if checkpoint.vocabulary is None:
        request.warn(
            "the model has no tokenizer, so the result cannot read or write text. "
            "Name one with --tokenizer."
        )
    checkpoint = _without_unwanted_drafts(checkpoint, request)
    return _with_output_for(target, checkpoint, request), target


def _choose(checkpoint: Checkpoint, request: Request, may_copy: bool) -> tuple[Checkpoint, Target]:
    plain = formats.TARGETS.get(request.to)
    can_copy = plain is not None and checkpoint.format in plain.copies_from
    if plain and not plain.holds_weights:
        return _vocabulary_alone(checkpoint), plain
    if plain and request.to == "gguf" and not checkpoint.tensors and not can_copy:
        adapters.refuse_alone(checkpoint, request.path)
        return _vocabulary_alone(checkpoint), plain

    if may_copy and can_copy and _is_unchanged(checkpoint, request):
        return checkpoint.stored or checkpoint, translation.copier(request.to, checkpoint)
    model = translation.canonical(checkpoint)
    if plain and can_copy and translation.family_of(model) is None:
        return checkpoint, plain

    adapters.refuse_alone(model, request.path)
    family, model = translation.require_canonical(model, "convert")
    targets = translation.targets_of(family)
    if request.to not in targets:
        raise UnsupportedError(
            f"{checkpoint.name} holds the architecture {model.architecture}, which cannot be "
            f"written as {request.to}. It can become: {', '.join(targets)}."
        )
    family.validated(model, "convert")
    return model, targets[request.to]


def _vocabulary_alone(checkpoint: Checkpoint) -> Checkpoint:
    model = translation.canonical_if_sound(checkpoint)
    model.require_vocabulary()
    return replace(model, tensors={})


def _is_unchanged(checkpoint: Checkpoint, request: Request) -> bool:
    """Then it is copied, with every key and tensor."""
    if not checkpoint.canonical:
        is_retyped = request.outtype and translation.is_quantised_folder(checkpoint)
        return not (checkpoint.overrides or is_retyped)
    family = translation.family_of(checkpoint)
    has_other_target = family is not None and request.to in translation.targets_of(family)
    if has_other_target and checkpoint.format != request.to:
        return False
    return translation.is_fit_to_copy(checkpoint, request)


def _check_options(target: Target, request: Request) -> None:
    for option in OPTIONS:
        value = getattr(request, option)
        flag = "--" + option.replace("_", "-")
        if isinstance(value, int) and value not in _RANGES[option]:
            raise UsageError(f"{flag} cannot be {value}. Give another value.")
        is_idle = value in (None, {}, ()) or (option == "parts" and value == 1)
        if is_idle or option in target.options:
            continue
        takers = [name for name, other in translation.all_targets() if option in other.options]
        where = f"{request.to}, only to {', '.join(dict.fromkeys(takers))}"
        if request.to in takers:
            where = f"this model in {request.to}"
        raise UsageError(f"{flag} does not apply to {where}. Leave it out.")


def _with_output_for(target: Target, checkpoint: Checkpoint, request: Request) -> Checkpoint:
    tensors = checkpoint.tensors
    if target.output == "always" and OUTPUT not in tensors:
        request.warn(
            f"{request.to} cannot tie the output to the embedding, so that matrix is stored twice."
        )
        return checkpoint.replace(tensors={OUTPUT: replace(tensors[EMBEDDING])})
    if target.output == "never" and OUTPUT in tensors:
        if not tensors[OUTPUT].same_bytes(tensors[EMBEDDING]):
            request.cannot_store(
                f"an output matrix of {checkpoint.architecture} that is not the embedding",
                "Choose hf",
            )
        return checkpoint.replace(tensors={OUTPUT: None})
    return checkpoint
