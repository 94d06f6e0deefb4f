"""From a folder in its own terms to a canonical checkpoint."""

from dataclasses import replace
from functools import partial

from ...checkpoint import Checkpoint
from ...checkpoint.names import EMBEDDING
from ...errors import DamagedError
from ...formats import hf
from ...models import Family
from ..config import measure, our_overrides, their_overrides
from ..outcome import accepted, refused
from ..tensors import unpacked, viewed
from . import weights
from .config import config_of, judge, language_keys, locate


def _anchor(family: Family) -> str:
    """A tensor without which a folder is no such model at all."""
    measured = (setting.measured for setting in family.settings.values() if setting.measured)
    return next(measured, (EMBEDDING, 0))[0]


def read(family: Family, stored: Checkpoint) -> Checkpoint:
    whole = {**stored.metadata[hf.CONFIG], **their_overrides(family, stored)}
    keys = language_keys(family, whole, stored.files[0].with_name(hf.CONFIG))
    overrides = our_overrides(family, stored)

    tensors = weights.whole_matrices(family, stored, keys)
    tensors = weights.of_language_model(family, tensors, keys)
    config = config_of(family, keys, tensors, overrides)
    if not keys.unsupported:
        tensors = unpacked(config, tensors, stored.name)
    tensors = weights.under_our_names(config, tensors)
    tensors = weights.without_repeats(config, tensors, keys)
    if weights.is_quantised_folder(stored):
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
    mismatch = config.table.mismatch(tensors, as_hf=True)
    if mismatch:
        raise DamagedError(
            f"{stored.name} does not match its config.json: {mismatch}. "
            "Take both from one download."
        )

    edited = replace(stored, metadata={**stored.metadata, hf.CONFIG: whole})
    return accepted(edited, config, viewed(config, tensors), keys.notes)
