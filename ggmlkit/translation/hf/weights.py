"""A folder's tensors, from the names that it has to those of the family's table."""

from dataclasses import replace
from fnmatch import fnmatchcase

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.names import EMBEDDING, OUTPUT
from ...checkpoint.stacks import reshaped
from ...errors import DamagedError
from ...formats import hf, quantised, safetensors, state_dicts
from ...models import Family
from ...nn import Architecture, Keys, Values
from ..config import matches
from ..outcome import left_out_note
from ..tensors import Tensors, renamed
from .config import TIED
from .parts import language_name, module_of, part_of, tower_of

USUAL_OUTPUT = "lm_head.weight"


def is_buffer(family: Family, name: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in family.hf.buffers)


def is_quantised_folder(checkpoint: Checkpoint) -> bool:
    if checkpoint.format != "hf":
        return False
    return any(checkpoint.metadata[hf.CONFIG].get(key) for key in quantised.KEYS)


def whole_matrices(family: Family, stored: Checkpoint, keys: Keys) -> dict[str, Tensor]:
    """With one tensor for each matrix that another library has quantised."""
    tensors = state_dicts.unwrapped(stored.tensors)
    settings = quantised.settings_of(keys)
    if settings is None or quantised.method_of(settings) in family.hf.quantised:
        return tensors
    try:
        parts = quantised.read(tensors, settings, stored.readings)
    except quantised.NotRead as how:
        keys.unsupported.append(f"its quantization_config says that it was quantised {how}")
        return tensors
    found = parts.tensors
    keys.notes += parts.notes
    keys.doubts += parts.doubts
    if any(tensor.storage.quantised for tensor in found.values()):
        keys.notes.append(
            f"its weights were already quantised, by {quantised.method_of(settings)}, and are "
            "taken as they are. Activations are not quantised with them."
        )
    else:
        keys.notes.append("its quantization_config is left over: the weights are plain floats.")
    return found


def of_language_model(
    family: Family, tensors: Tensors, keys: Keys, whole: Values
) -> dict[str, Tensor]:
    tensors = family.plain_folder_tensors(dict(tensors))
    known = ("vision",) if tower_of(whole) else ()
    own = {}
    others = []
    for name, tensor in tensors.items():
        part = part_of(family, name)
        if part and part.name not in known:
            others.append(module_of(name))
        elif not (part or is_buffer(family, name)):
            own[language_name(family, name)] = tensor
    if others:
        keys.notes.append(left_out_note(len(others), others))
    return own


def without_settings(family: Family, tensors: Tensors) -> dict[str, Tensor]:
    globs = family.hf.settings_tensors
    return {name: tensor for name, tensor in tensors.items() if not matches(name, globs)}


def with_usual_axes(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    """mlx-lm has a convolution as [channels, taps, 1], and transformers as [channels, 1, taps]."""
    found = dict(tensors)
    for name, tensor in tensors.items():
        usual = config.table[name].folder_shape
        if len(usual) == 3 and usual[1] == 1 and tensor.shape == (usual[0], usual[2], 1):
            found[name] = reshaped(tensor, usual)
    return found


def under_our_names(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    usual = {row.hf: name for name, row in config.table.items() if row.hf}
    headless = {theirs.removeprefix(config.hf.prefix): ours for theirs, ours in usual.items()}
    others = {USUAL_OUTPUT: OUTPUT} | headless
    # Of two tensors for one place, the one with the usual name takes it. The other is refused.
    taken = {usual[name] for name in tensors if name in usual}
    free = {theirs: ours for theirs, ours in others.items() if ours not in taken}
    return renamed(tensors, free | usual)


def without_empty_biases(config: Architecture, tensors: Tensors) -> dict[str, Tensor]:
    """GPTQ gives every matrix a bias, which is zeros where the model has none."""
    extra = [name for name in tensors if name.endswith(".bias") and name not in config.table]
    empty = {name for name in extra if not tensors[name].numpy().any()}
    return {name: tensor for name, tensor in tensors.items() if name not in empty}


def without_repeats(config: Architecture, tensors: Tensors, keys: Keys) -> dict[str, Tensor]:
    """A tied matrix may be saved twice, or once under either name. It is kept as the embedding."""
    found = dict(tensors)
    for copy, original in config.hf.copies.items():
        if copy in found and original in found and found[copy].same_bytes(found[original]):
            del found[copy]
    if OUTPUT not in found or OUTPUT not in config.table:
        return found
    is_tied = keys.get(TIED, False)
    if EMBEDDING not in found:
        if is_tied:
            found[EMBEDDING] = found.pop(OUTPUT)
    elif found[OUTPUT].source is found[EMBEDDING].source or (
        is_tied and found[OUTPUT].same_bytes(found[EMBEDDING])
    ):
        del found[OUTPUT]
    return found


def with_output(
    config: Architecture, tensors: Tensors, keys: Keys, stored: Checkpoint
) -> dict[str, Tensor]:
    """The output matrix may be absent only if it is tied, and a family may need it all the same."""
    row = config.table.get(OUTPUT)
    if row is None or OUTPUT in tensors:
        return dict(tensors)
    was_repeated = any(
        name.endswith((row.hf or USUAL_OUTPUT, USUAL_OUTPUT)) for name in stored.tensors
    )
    if not (was_repeated or keys.get(TIED, False)):
        raise DamagedError(
            f"the weights lack {row.hf}, and {keys.origin} does not tie it to the embedding. "
            f"Take a whole copy, or set {TIED}."
        )
    return dict(tensors) if row.optional else {**tensors, OUTPUT: replace(tensors[EMBEDDING])}


def is_from_mlx(checkpoint: Checkpoint) -> bool:
    header = checkpoint.metadata.get(safetensors.METADATA, {}) if checkpoint.format == "hf" else {}
    return bool(header.get("format") == "mlx")
