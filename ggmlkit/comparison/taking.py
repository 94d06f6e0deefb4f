"""`--from` and `--take`: a model with some parts of another."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..checkpoint import Checkpoint, Tensor, Vocabulary
from ..checkpoint.names import EMBEDDING, OUTPUT, ROPE_DIVISORS, matching
from ..checkpoint.sources import Computed
from ..errors import UnsupportedError, UsageError, listing
from ..quant import F32, Bytes, decoded_type
from ..translation import require_canonical, with_vocabulary
from .tensors import arranged_like, comparable

ROPE = "rope"


def is_of_rope(key: str) -> bool:
    """Formats spell one rope in several ways, so its keys count as one setting."""
    return key.startswith("rope_")


def _with_template(ours: Vocabulary, theirs: Vocabulary) -> Vocabulary:
    return ours.with_templates(theirs.templates)


def _with_stops(ours: Vocabulary, theirs: Vocabulary) -> Vocabulary:
    return replace(ours, eos=theirs.eos, stops=theirs.stops)


def _with_tokens(ours: Vocabulary, theirs: Vocabulary) -> Vocabulary:
    """Our stops hold only while their ids mean what they did."""
    kept = all(ours.tokens[n : n + 1] == theirs.tokens[n : n + 1] for n in ours.end_ids)
    return _with_template(_with_stops(theirs, ours) if kept else theirs, ours)


_OF_VOCABULARY = {"template": _with_template, "tokens": _with_tokens, "stops": _with_stops}
PARTS = (*_OF_VOCABULARY, "sampling", ROPE)


def _with_rope(model: Checkpoint, donor: Checkpoint) -> Checkpoint:
    config = {key: value for key, value in donor.config.items() if is_of_rope(key)}
    if ROPE_DIVISORS in model.tensors or ROPE_DIVISORS in donor.tensors:
        model = model.replace(tensors={ROPE_DIVISORS: donor.tensors.get(ROPE_DIVISORS)})
    return model.replace(config=config)


def _in_place_of(old: Tensor, new: Tensor) -> Tensor:
    """The new values, to be written in the old type."""

    def rows(start: int, stop: int) -> Bytes:
        return F32.encode(new.rows(start, stop).astype(np.float32, copy=False))

    if new.storage is old.storage:
        return new
    storage = decoded_type(new.type, new.storage.bits, old.storage)
    return Tensor(new.shape, storage, Computed(new.source.count, rows), old.source_name)


def _with_tensors(model: Checkpoint, donor: Checkpoint, glob: str) -> Checkpoint:
    ours = comparable(model, donor)
    found = matching(comparable(donor, model), glob)
    if not found:
        raise UsageError(
            f"{donor.name} has no {glob} to take. Give one of {', '.join(PARTS)}, a config key "
            f"such as norm_eps, or tensors such as {EMBEDDING} or 'blk.*.attn_q'."
        )
    misfits = [name for name in found if name not in ours or ours[name].shape != found[name].shape]
    if misfits:
        raise UnsupportedError(
            f"{model.name} has no place of the right shape for {listing(misfits)}. "
            f"Convert {donor.name} itself."
        )
    tensors: dict[str, Tensor | None] = {
        name: _in_place_of(ours[name], new) for name, new in found.items()
    }
    if OUTPUT in tensors and OUTPUT not in model.tensors and OUTPUT not in donor.tensors:
        del tensors[OUTPUT]
    return model.replace(tensors=tensors)


def _with_part(model: Checkpoint, donor: Checkpoint, part: str) -> Checkpoint:
    if part in _OF_VOCABULARY:
        theirs = donor.require_vocabulary()
        return with_vocabulary(model, _OF_VOCABULARY[part](model.vocabulary or theirs, theirs))
    if part == "sampling":
        return replace(model, sampling=donor.sampling)
    if part == ROPE:
        return _with_rope(model, donor)
    if part in donor.config and part in model.config:
        return model.replace(config={part: donor.config[part]})
    return _with_tensors(model, donor, part)


def taken(model: Checkpoint, donor: Checkpoint, parts: Iterable[str]) -> Checkpoint:
    """Each part is one of `PARTS`, a config key, or a glob of tensors."""
    _, model = require_canonical(model, "mend")
    _, donor = require_canonical(donor, "take from")
    donor = arranged_like(donor, model)
    for part in parts:
        model = _with_part(model, donor, part)
    return replace(model, files=(*model.files, *donor.files))
