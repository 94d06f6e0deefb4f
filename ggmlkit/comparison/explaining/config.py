"""The config stage: the settings that differ, each with what it does to the logits."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...checkpoint import Checkpoint
from ...checkpoint.checkpoint import Assumption
from ...checkpoint.names import EMBEDDING, OUTPUT, ROPE_DIVISORS
from ...errors import Error, listing
from ...formats.gguf import ARCHITECTURE
from ...graph.ops import Angles
from ...quant import Array
from ...translation import build_graph, family_of
from ..settings import Changes, changes
from ..taking import ROPE, is_of_rope, taken
from ..tensors import comparable
from .findings import Fault
from .sides import Sides

NO_EFFECT = 1e-7  # in nats, which float32's own noise reaches
USUAL_ROPE_BASE = 10000.0
_BY_TOKEN = (EMBEDDING, OUTPUT, "output.bias")
_OF_LONG_TEXTS = ("window", "context_length", "chunk", "text_length", "keeps_end")
# An embedder's settings whose effect the angle between two vectors does not show.
_BEYOND_THE_HEAD = {
    "normalised": "the length of each vector",
    "vector_length": "the number of a vector's values",
    **dict.fromkeys(("prompts", "default_prompt", "templated"), "what is put around a text"),
    **dict.fromkeys(("pools_prompt", "padding_id"), "which tokens are pooled"),
}
# Tools pad the first, and the others only say how an embedder's folder is laid out or used.
_IDLE = ("vocab_size", "position_offset", "similarity", "score_activation")


def _shapes(ours: Checkpoint, theirs: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The number of tokens is left out, since tools pad it."""
    return {
        name: tensor.shape[name in _BY_TOKEN :]
        for name, tensor in comparable(ours, theirs).items()
        if name != ROPE_DIVISORS
    }


def other_structure(model: Checkpoint, reference: Checkpoint) -> Fault | None:
    """With one, their weights and settings cannot be compared one by one."""
    if model.architecture != reference.architecture:
        cause = f"it is a {model.architecture} model, and the reference is {reference.architecture}"
        return Fault("config", "general.architecture", cause)
    differing = changes(_shapes(model, reference), _shapes(reference, model))
    if not differing:
        return None
    lacking = [name for name, (ours, _) in differing.items() if ours is None]
    extra = [name for name, (_, theirs) in differing.items() if theirs is None]
    sizes = changes(model.config, reference.config)
    sizes = {
        key: pair for key, pair in sizes.items() if key.endswith(("_count", "_length", "_size"))
    }
    if sizes:
        return Fault("config", _keys(model, sizes), _in_words(sizes))
    if lacking:
        return Fault("weights", listing(lacking), "it lacks these tensors of the reference")
    if extra:
        return Fault("weights", listing(extra), "the reference has no such tensors")
    return Fault("weights", listing(differing), "these tensors have other shapes in the reference")


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else f"{value!s:.60}"


def _in_words(differing: Changes) -> str:
    return "; ".join(
        f"{key} is {_shown(ours)}, and the reference's is {_shown(theirs)}"
        for key, (ours, theirs) in differing.items()
    )


def _keys(model: Checkpoint, differing: Changes) -> str:
    """As its file spells them."""
    family = family_of(model)
    if family is None or model.format != "gguf":
        return listing(differing)
    in_gguf = {key: family.settings[key].gguf_key for key in differing}
    return listing(f"{family.gguf_name()}.{own}" if own else key for key, own in in_gguf.items())


def _turns(checkpoint: Checkpoint) -> list[Array]:
    """All that its rope keys and tensors come to."""
    turns = []
    for node in build_graph(checkpoint).nodes:
        if isinstance(node, Angles):
            turns.append(np.append(node.frequencies, node.amplitude))
            if node.long_frequencies is not None:
                turns.append(np.append(node.long_frequencies, node.training_length))
    return turns


def _turn_alike(ours: Checkpoint, theirs: Checkpoint) -> bool:
    our_turns = _turns(ours)
    their_turns = _turns(theirs)
    return len(our_turns) == len(their_turns) and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-4, atol=1e-20)
        for a, b in zip(our_turns, their_turns)
    )


def _is_idle_window(key: str, pair: list[Any], context: int) -> bool:
    return key == "sliding_window" and all(size is None or size >= context for size in pair)


def _groups(sides: Sides) -> dict[str, Changes]:
    """By the part to take."""
    differing = changes(sides.model.config, sides.reference.config)
    context = sides.reference.config["context_length"]
    groups = {
        key: {key: pair}
        for key, pair in differing.items()
        if not (key in _IDLE or is_of_rope(key) or _is_idle_window(key, pair, context))
    }
    if not _turn_alike(taken(sides.reference, sides.model, [ROPE]), sides.reference):
        groups[ROPE] = {key: pair for key, pair in differing.items() if is_of_rope(key)}
    return groups


def _effect(sides: Sides, parts: list[str]) -> float | None:
    """None if those settings make no model without the others that differ."""
    try:
        return sides.distance(taken(sides.reference, sides.model, parts))[0]
    except Error:
        return None


def _fault(sides: Sides, groups: dict[str, Changes], effect: float | None) -> Fault | None:
    differing = {key: pair for group in groups.values() for key, pair in group.items()}
    cause = _in_words(differing) or "its rope has other frequencies"
    is_for_long_texts = any(word in part for part in groups for word in (ROPE, *_OF_LONG_TEXTS))
    if effect is not None and effect > NO_EFFECT:
        cause += f". That alone moves the {sides.head.answers} by {sides.head.in_words(effect)}"
    elif any(part in _BEYOND_THE_HEAD for part in groups):
        cause += f". That changes {_BEYOND_THE_HEAD[min(groups.keys() & _BEYOND_THE_HEAD)]}"
    elif is_for_long_texts:
        cause += f". That changes nothing in {len(sides.sample)} tokens, but does in longer texts"
    elif effect is not None:
        sides.notes.append(f"{cause}, which does not change the {sides.head.answers}.")
        return None
    return Fault("config", _keys(sides.model, differing) or ROPE_DIVISORS, cause, tuple(groups))


def _unstated_rope_base(model: Checkpoint) -> Fault | None:
    """For a missing key ggmlkit assumes the family's own value, and llama.cpp does not."""
    key = f"{model.metadata.get(ARCHITECTURE)}.rope.freq_base"
    base = model.config.get("rope_base", USUAL_ROPE_BASE)
    if model.format != "gguf" or base == USUAL_ROPE_BASE or not _is_assumed(model, "rope_base"):
        return None
    cause = (
        f"it lacks that key, so llama.cpp takes {USUAL_ROPE_BASE:g}, and the reference's is "
        f"{base:g}"
    )
    return Fault("config", key, cause, (ROPE,), ("--meta", f"{key}={base}"))


def _is_assumed(model: Checkpoint, key: str) -> bool:
    return any(isinstance(note, Assumption) and note.key == key for note in model.notes)


def faults(sides: Sides) -> Iterator[Fault]:
    groups = _groups(sides)
    effects = {part: _effect(sides, [part]) for part in groups}
    if None in effects.values():
        found = [_fault(sides, groups, _effect(sides, list(groups)))]
    else:
        found = [_fault(sides, {part: groups[part]}, effects[part]) for part in groups]
    if ROPE not in groups:
        found.append(_unstated_rope_base(sides.model))
    return filter(None, found)
