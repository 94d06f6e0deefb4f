"""`--diff`: how two models differ as data, whatever their formats."""

from typing import Any

from ..checkpoint import Checkpoint
from ..loading import Location, as_checkpoint
from ..translation import canonical_if_sound, is_quantised_folder, part_tensors
from . import tensors
from .settings import config_changes
from .vocabulary import vocabulary_changes


def _under_common_names(first: Checkpoint, second: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Two files of one kind that are in their own terms stay so."""
    kinds = {(each.format, each.architecture, each.canonical) for each in (first, second)}
    if len(kinds) == 1 and not (is_quantised_folder(first) or is_quantised_folder(second)):
        return first, second
    first = canonical_if_sound(first)
    second = canonical_if_sound(second)
    if first.format == second.format and first.canonical != second.canonical:
        return first.stored or first, second.stored or second
    return first, tensors.arranged_like(second, first)


def _tensors(count: int) -> str:
    return "1 tensor" if count == 1 else f"{count} tensors"


def _differing_parts(found: dict[str, Any]) -> list[str]:
    parts = [f"their {part}" for part in ("config", "vocabulary") if found[part]]
    if found["only_in_model"] or found["only_in_other"]:
        parts.append("which tensors they have")
    differing = [entry for entry in found["tensors"] if entry["error"] != 0]
    errors = [entry["error"] for entry in differing if entry["error"] is not None]
    if len(errors) < len(differing):
        parts.append(f"the shapes of {_tensors(len(differing) - len(errors))}")
    if errors:
        parts.append(f"the values of {_tensors(len(errors))}, by at most {100 * max(errors):.3g}%")
    return parts


def diff(model: Location | Checkpoint, other: Location | Checkpoint) -> dict[str, Any]:
    """Differences as [model's, other's]."""
    first, second = _under_common_names(as_checkpoint(model), as_checkpoint(other))
    ours = tensors.comparable(first, second)
    theirs = tensors.comparable(second, first)
    if first.format == second.format:
        ours |= part_tensors(first)
        theirs |= part_tensors(second)
    entries = []
    for name in filter(theirs.__contains__, ours):
        types = [ours[name].type, theirs[name].type]
        entries.append({"name": name, "types": types, **tensors.distance(ours[name], theirs[name])})
    found = {
        "config": config_changes(first, second),
        "vocabulary": vocabulary_changes(first.vocabulary, second.vocabulary),
        "only_in_model": [name for name in ours if name not in theirs],
        "only_in_other": [name for name in theirs if name not in ours],
        "tensors": entries,
    }
    parts = _differing_parts(found)
    verdict = f"they differ in {', '.join(parts)}" if parts else "they are the same model"
    return found | {"same": not parts, "verdict": verdict}
