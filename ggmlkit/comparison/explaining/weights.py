"""The weights stage: each tensor against the reference's, and one fault for each cause."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from threadpoolctl import threadpool_limits

from ...checkpoint import Checkpoint
from ...checkpoint.files import drop_mapped_pages
from ...checkpoint.names import ROPE_DIVISORS, layer_of, without_layer
from ...errors import listing
from ...formats.gguf.model_keys import RESCALED
from ...host import Progress
from ...workers import Workers
from ..tensors import comparable
from . import activations, adapter
from .changes import LOW_RANK, SLIGHT, UNRELATED, Change, far_change, low_rank, slight_scale
from .findings import Fault
from .rounding import Pair, is_coarse
from .sides import Sides

FEWEST_INVERSIONS = 8  # in all the layers of one kind of tensor
MOST_CORRECTED_ROWS = 4  # such as those of the few huge channels of the residual stream
CALIBRATED_INVERSIONS = 5e-4  # of a matrix's values. Calibration gives several times as many
_CALIBRATED = (
    "its codes were chosen by calibration, so a change smaller than the rounding shows only if "
    "the reference is an adapter on its base."
)


@dataclass
class Survey:
    """What one pass over a pair of tensors finds."""

    pair: Pair
    change: Change | None = None
    inversions: int = 0
    sampled: int = 1
    share: adapter.Share | None = None


def _survey(reference: Checkpoint, pair: Pair) -> Survey:
    survey = Survey(pair)
    if pair.error:
        ours, theirs = pair.samples()
        base = reference.lineage.base.tensors.get(pair.name) if reference.lineage else None
        survey.share = adapter.share_of(pair, ours, theirs, base)
        survey.inversions = pair.inversions(ours, theirs)
        survey.sampled = ours.size
        if pair.is_far:
            survey.change = far_change(pair, reference)
        else:
            survey.change = slight_scale(ours, theirs, pair.usual_error)
        if survey.inversions and not survey.change and pair.error > 1.3 * pair.usual_error:
            survey.change = low_rank(ours, theirs, pair.usual_error)
    drop_mapped_pages()
    return survey


def _pairs(model: Checkpoint, reference: Checkpoint) -> list[Pair]:
    theirs = comparable(reference, model)
    return [
        Pair(name, tensor, theirs[name])
        for name, tensor in comparable(model, reference).items()
        if name != ROPE_DIVISORS and tensor.size
    ]


def _surveys(sides: Sides, progress: Progress | None) -> list[Survey]:
    pairs = _pairs(sides.model, sides.reference)
    surveys = []
    with threadpool_limits(1), Workers(sides.threads) as workers:
        for survey in workers.map(partial(_survey, sides.reference), pairs):
            surveys.append(survey)
            if progress:
                progress(len(surveys), len(pairs))
    return surveys


def _is_calibrated(sides: Sides, surveys: Sequence[Survey]) -> bool:
    """Calibration passes over the nearest code all over a model, and so its errors cancel."""
    rounded = [
        each
        for each in surveys
        if is_coarse(each.pair.ours) and layer_of(each.pair.name) is not None and not each.change
    ]
    straying = [
        each.pair for each in rounded if each.inversions > CALIBRATED_INVERSIONS * each.sampled
    ]
    return len(straying) > len(rounded) / 2 and activations.errors_cancel(sides, straying)


def _by_kind(surveys: Sequence[Survey]) -> list[list[Survey]]:
    kinds = defaultdict(list)
    for survey in surveys:
        kinds[without_layer(survey.pair.name)].append(survey)
    return list(kinds.values())


def _may_be_a_correction(survey: Survey) -> bool:
    """Calibration corrects a matrix for earlier errors: in few directions, or in a few rows."""
    pair = survey.pair
    if survey.change is None or not is_coarse(pair.ours):
        return False
    if not pair.error < min(0.5, 2 * pair.allowed_error):
        return False
    if survey.change.kind in (LOW_RANK.kind, UNRELATED.kind):
        return True
    rows = pair.wrong_rows.tolist()
    is_in_layer = layer_of(pair.name) is not None
    return is_in_layer and 0 < len(rows) <= MOST_CORRECTED_ROWS and bool(pair.ours.take(rows).any())


def _pardon_corrections(surveys: Sequence[Survey]) -> None:
    """A low-rank part in most layers is an adapter's."""
    for kind in _by_kind(surveys):
        suspects = list(filter(_may_be_a_correction, kind))
        low = [each for each in suspects if each.change and each.change.kind == LOW_RANK.kind]
        if len(low) <= max(1, 0.75 * len(kind)):
            for each in suspects:
                each.change = None


def _slightly_changed(surveys: Sequence[Survey]) -> list[str]:
    names = []
    for kind in _by_kind(surveys):
        touched = [each for each in kind if each.inversions]
        if sum(each.inversions for each in touched) >= FEWEST_INVERSIONS:
            # So small a change may by chance show in none of a layer's sampled rows.
            names += [
                each.pair.name for each in (kind if len(touched) > len(kind) / 4 else touched)
            ]
    return names


def _changes(sides: Sides, surveys: Sequence[Survey]) -> dict[str, Change]:
    is_calibrated = _is_calibrated(sides, surveys)
    if is_calibrated:
        _pardon_corrections(surveys)
    found = {each.pair.name: each.change for each in surveys if each.change}
    vague = {
        name for name, change in found.items() if change.kind in (LOW_RANK.kind, UNRELATED.kind)
    }
    shares = {
        each.pair.name: each.share
        for each in surveys
        if each.share and (each.change is None or each.pair.name in vague)
    }
    found |= adapter.changes(shares)
    rest = [each for each in surveys if each.pair.name not in found and not each.share]
    if is_calibrated:
        sides.notes.append(_CALIBRATED)
        rest = [each for each in rest if not is_coarse(each.pair.ours)]
    return found | dict.fromkeys(_slightly_changed(rest), SLIGHT)


def _by_cause(changes: Mapping[str, Change]) -> dict[str, list[str]]:
    """One adapter shows clearly in some tensors, and only as some change in others."""
    causes = defaultdict(list)
    for name, change in changes.items():
        causes[change.kind].append(name)
    vague = [each.kind for each in (LOW_RANK, UNRELATED, SLIGHT) if each.kind in causes]
    if vague:
        clearest = max(vague, key=lambda kind: len(causes[kind]) * (kind != SLIGHT.kind))
        if len(causes[SLIGHT.kind]) > 4 * len(causes[clearest]):
            clearest = SLIGHT.kind
        causes[clearest] = [
            name for kind in dict.fromkeys([clearest, *vague]) for name in causes.pop(kind)
        ]
    return {kind: names for kind, names in causes.items() if names}


def _globs(names: Sequence[str], model: Checkpoint) -> tuple[str, ...]:
    """A kind of tensor that is named in all of its layers gets one glob."""
    in_layers = [name for name in model.tensors if layer_of(name) is not None]
    incomplete = {without_layer(name) for name in set(in_layers).difference(names)}

    def glob(name: str) -> str:
        kind = without_layer(name)
        return name if kind == name or kind in incomplete else f"blk.*.{kind}"

    return tuple(dict.fromkeys(map(glob, names)))


def faults(sides: Sides, progress: Progress | None) -> Iterator[Fault]:
    if any(each.metadata.get(RESCALED) for each in (sides.model, sides.reference)):
        sides.notes.append("its channels were rescaled, so only what it computes is compared.")
        return
    changes = _changes(sides, _surveys(sides, progress))
    for kind, names in _by_cause(changes).items():
        globs = _globs(names, sides.model)
        first = names[0]
        detail = changes[first].detail
        cause = f"{len(names):,} of its tensors {kind}"
        if len(names) == 1:
            cause = f"its weights in {first} {kind}"
        if detail:
            cause += f": {detail}" if len(names) == 1 else f". In {first}, {detail}"
        yield Fault("weights", listing(globs, 8), cause, globs)
