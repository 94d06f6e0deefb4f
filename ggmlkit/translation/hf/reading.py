"""From a folder in its own terms to a canonical checkpoint."""

from dataclasses import replace
from functools import partial

from ...checkpoint import Checkpoint
from ...checkpoint.names import EMBEDDING
from ...errors import DamagedError
from ...formats import hf, quantised
from ...formats.reading.documents import Document
from ...models import Family
from ...nn import Architecture, Keys, Values
from ...nn.embedder import Embedder
from .. import embedders, hadamard
from ..config import measure, our_overrides, their_overrides
from ..outcome import accepted, refused
from ..tensors import unpacked, viewed
from . import weights
from .config import config_of, judge, language_keys, locate, modules_in
from .parts import language_name


def _anchor(family: Family) -> str:
    """A tensor without which a folder is no such model at all."""
    measured = (setting.measured for setting in family.settings.values() if setting.measured)
    return next(measured, (EMBEDDING, 0))[0]


def _with_side_settings(stored: Checkpoint) -> Values:
    """Some quantisers have kept their settings, or a part of them, in a file of their own."""
    whole = dict(stored.metadata[hf.CONFIG])
    for name, method in hf.QUANTISER_FILES.items():
        if name in stored.metadata and any(key.endswith(".qweight") for key in stored.tensors):
            stated = Document(whole, hf.CONFIG).section("quantization_config").values
            whole["quantization_config"] = {
                "quant_method": method,
                **stored.metadata[name],
                **stated,
            }
    is_named = any(map(whole.get, quantised.KEYS))
    if not is_named and any(name.endswith(".weight_scale_2") for name in stored.tensors):
        whole["quantization_config"] = {"quant_method": "modelopt"}
    return whole


def _folding(config: Architecture, stored: Checkpoint, keys: Keys) -> hadamard.Folding:
    manifest = Keys(stored.metadata[hf.ROTATION], hf.ROTATION)
    ours = {name: language_name(type(config), name) for name in hadamard.manifest_names(manifest)}
    folding = hadamard.from_folder(manifest, ours, config)
    keys.unsupported += [f"in {hf.ROTATION}, {cause}" for cause in manifest.unsupported]
    return folding


def read(family: Family, stored: Checkpoint) -> Checkpoint:
    whole = _with_side_settings(stored) | their_overrides(family, stored)
    modules = {}
    if issubclass(family, Embedder):
        modules = modules_in(stored)
        stored = embedders.with_module_tensors(stored)
    keys = language_keys(family, whole | modules, stored.files[0].with_name(hf.CONFIG))
    overrides = our_overrides(family, stored)

    tensors = weights.whole_matrices(family, stored, keys)
    tensors = weights.of_language_model(family, tensors, keys, whole)
    config = config_of(family, keys, tensors, overrides)
    tensors = weights.without_settings(family, tensors)
    if not keys.unsupported:
        tensors = unpacked(config, tensors, stored.name)
    tensors = weights.under_our_names(config, tensors)
    tensors = weights.without_repeats(config, tensors, keys)
    if any(map(whole.get, quantised.KEYS)):
        tensors = weights.without_empty_biases(config, tensors)
    if _anchor(family) not in tensors:
        return refused(
            stored, *keys.unsupported or [f"it has no {config.table[_anchor(family)].hf}"]
        )

    config = config.changed(
        **measure(family, tensors, stored.name, partial(locate, keys)) | overrides
    )
    judge(family, keys, stored.ignored_keys)
    extras = config.table.extras(tensors)
    if keys.unsupported or extras:
        return refused(stored, *keys.unsupported, extras)
    tensors = weights.with_output(config, tensors, keys, stored)
    tensors = weights.with_usual_axes(config, tensors)
    mismatch = config.table.mismatch(tensors, as_hf=True)
    if mismatch:
        raise DamagedError(
            f"{stored.name} does not match its config.json: {mismatch}. "
            "Take both from one save of the model."
        )

    tensors = viewed(config, tensors)
    if hf.ROTATION in stored.metadata:
        folding = _folding(config, stored, keys)
        fault = hadamard.fault(folding, tensors)
        if keys.unsupported or fault:
            return refused(stored, *keys.unsupported, fault)
        tensors = hadamard.unrotated(folding, config, tensors, from_folder=True)
    edited = replace(
        stored, metadata={**stored.metadata, hf.CONFIG: whole}, doubts=tuple(keys.doubts)
    )
    return accepted(edited, config, tensors, keys.notes)
