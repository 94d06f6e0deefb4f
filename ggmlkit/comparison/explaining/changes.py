"""What kind of change a tensor has had, where rounding does not explain it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...checkpoint import Checkpoint, Tensor
from ...checkpoint.names import EMBEDDING, OUTPUT, layer_of, without_layer
from ...errors import listing
from ...quant import Array, Floats
from .rounding import SAMPLE_COLUMNS, Pair, size

ROWS_TRIED = 4
MOST_RANK = 64


class Change(NamedTuple):
    """Tensors with the same `kind` have one cause. `detail` is about one of them."""

    kind: str
    detail: str = ""


LOW_RANK = Change(
    "differ from the reference by a low-rank part, as when an adapter is left out or merged twice"
)
SLIGHT = Change(
    "were not rounded from the reference's values, but from slightly other ones, as when an "
    "adapter is left out or merged twice"
)
UNRELATED = Change(
    "hold other values than the reference, as of another fine-tune or a coarser type"
)


def _is_near(ours: Array, theirs: Array, pair: Pair) -> bool:
    return bool(size(ours - theirs) <= min(0.7, pair.allowed_error) * size(theirs))


def _factor(ours: Floats, theirs: Floats) -> float:
    """What theirs are best multiplied by, to give ours."""
    return float(np.vdot(ours, theirs)) / max(float(np.vdot(theirs, theirs)), 1e-30)


def _some(rows: Array) -> list[int]:
    return [int(row) for row in rows[:: max(1, len(rows) // ROWS_TRIED)][:ROWS_TRIED]]


def _rows_to_try(pair: Pair) -> list[int]:
    return _some(pair.wrong_rows) or [0]


def _nearest_rows(rows: Floats, tensor: Tensor) -> Floats:
    best = np.zeros_like(rows)
    least = np.full(len(rows), np.inf)
    for start, stop in tensor.tiles():
        tile = tensor.rows(start, stop)
        distances = np.square(tile).sum(axis=1) - 2 * rows @ tile.T
        nearer = distances.min(axis=1) < least
        best[nearer] = tile[distances.argmin(axis=1)][nearer]
        least = np.minimum(least, distances.min(axis=1))
    return best


def _not_finite(pair: Pair, reference: Checkpoint) -> Change | None:
    if np.isfinite(pair.error):
        return None
    return Change("are damaged", f"it holds NaN or infinity in {_row_span(pair)}")


def _swapped(pair: Pair, reference: Checkpoint) -> Change | None:
    rows = _rows_to_try(pair)
    ours = pair.ours.take(rows)
    own_miss = size(ours - pair.theirs.take(rows))
    for name, other in reference.tensors.items():
        if name == pair.name or other.shape != pair.ours.shape:
            continue
        theirs = other.take(rows)
        if _is_near(ours, theirs, pair) and size(ours - theirs) < own_miss / 2:
            is_other_layer = without_layer(name) == without_layer(pair.name)
            kind = (
                "are of other layers"
                if is_other_layer and layer_of(name) is not None
                else "are swapped"
            )
            return Change(kind, f"it holds the reference's {name}")
    return None


def _shifted_or_scaled(pair: Pair, reference: Checkpoint) -> Change | None:
    ours, theirs = pair.samples()
    miss = size(ours - theirs)
    shift = float(np.mean(ours - theirs))
    factor = _factor(ours, theirs)
    rests = size(ours - theirs - shift), size(ours - factor * theirs)
    if min(rests) > min(miss / 2, pair.allowed_error * max(size(ours), 1e-30)) or not factor:
        return None
    if rests[0] <= rests[1]:
        return Change(f"are shifted by {shift:+.2g}")
    return Change(f"are scaled by {factor:.2g}")


def _transposed(pair: Pair, reference: Checkpoint) -> Change | None:
    if len(pair.theirs.shape) < 2:
        return None
    length = min(*pair.theirs.shape[-2:], SAMPLE_COLUMNS)
    first_column = pair.theirs.rows(0, length)[:, 0]
    is_transposed = length >= 8 and _is_near(pair.ours.rows(0, 1)[0, :length], first_column, pair)
    return Change("are transposed") if is_transposed else None


def _reordered_rows(pair: Pair, reference: Checkpoint) -> Change | None:
    rows = _rows_to_try(pair)
    ours = pair.ours.take(rows)
    if _is_near(ours, pair.theirs.take(rows), pair) or not size(ours):
        return None
    if not _is_near(ours, _nearest_rows(ours, pair.theirs), pair):
        return None
    return Change("have their rows in another order")


def _reordered_columns(pair: Pair, reference: Checkpoint) -> Change | None:
    """Sorted rows of a bell curve all look alike, so a matrix's columns are matched whole."""
    ours, theirs = pair.samples()
    if len(ours) == 1:
        is_reordered = _is_near(np.sort(ours), np.sort(theirs), pair)
        return Change("have their values in another order") if is_reordered else None
    columns = ours.T[np.argsort(np.square(ours - theirs).sum(axis=0))[-ROWS_TRIED:]]
    nearest = _nearest_rows(columns, Tensor.of(theirs.T))
    is_reordered = _is_near(columns, nearest, pair) and not _is_near(ours, theirs, pair)
    return Change("have their columns in another order") if is_reordered else None


def _row_span(pair: Pair) -> str:
    rows = pair.wrong_rows
    if len(rows) == 1:
        return f"row {rows[0]}"
    is_run = rows[-1] - rows[0] == len(rows) - 1
    return f"{'rows' if is_run else f'{len(rows):,} rows from'} {rows[0]} to {rows[-1]}"


def _partly_wrong(pair: Pair, reference: Checkpoint) -> Change | None:
    rows = pair.wrong_rows
    if not len(rows):
        return None
    is_empty = not pair.ours.take(_some(rows)).any(axis=1).all()
    if pair.name in (EMBEDDING, OUTPUT) and reference.vocabulary and pair.has_sound_rest:
        tokens = reference.vocabulary.tokens
        names = listing(repr(tokens[row]) for row in rows[:100].tolist() if row < len(tokens))
        if not is_empty or len(rows) < len(tokens) / 100:
            return Change(
                "have stale rows for some tokens", f"{len(rows):,} differ, those of {names}"
            )
    if is_empty:
        return Change("are damaged", f"it has zeros in {_row_span(pair)}")
    is_run = rows[-1] - rows[0] == len(rows) - 1
    if is_run and pair.has_sound_rest and pair.ours.source.count > 1:
        return Change("are damaged", f"it has other values in {_row_span(pair)}")
    return None


def low_rank(ours: Floats, theirs: Floats, noise: float) -> Change | None:
    """If a few directions hold most of what the difference has beyond the noise."""
    misses = (ours - theirs)[:, :SAMPLE_COLUMNS]
    most = min(MOST_RANK, min(misses.shape) // 2)
    if most < 4:
        return None
    energies = np.linalg.svd(misses, compute_uv=False) ** 2
    noise_edge = (
        np.mean(energies[most:]) * (1 + np.sqrt(min(misses.shape) / max(misses.shape))) ** 2
    )
    standing_out = energies[:most][energies[:most] > 4 * noise_edge]
    excess = energies.sum() - misses.size * (noise * size(theirs)) ** 2
    if standing_out.sum() < max(0.6 * excess, 0.2 * energies.sum()):
        return None
    return LOW_RANK._replace(
        detail=(
            f"that part is {np.sqrt(standing_out.sum() / misses.size) / size(theirs):.1%} of its "
            "size"
        )
    )


def _low_rank(pair: Pair, reference: Checkpoint) -> Change | None:
    return low_rank(*pair.samples(), pair.usual_error)


_TESTS: tuple[Callable[[Pair, Checkpoint], Change | None], ...] = (
    _not_finite,
    _swapped,
    _shifted_or_scaled,
    _transposed,
    _reordered_rows,
    _partly_wrong,
    _low_rank,
    _reordered_columns,
)


def far_change(pair: Pair, reference: Checkpoint) -> Change:
    """Of a tensor that lies further from the reference's than its type explains."""
    found = next(filter(None, (test(pair, reference) for test in _TESTS)), None)
    return found or UNRELATED._replace(
        detail=f"it differs by {pair.error:.1%}, where its type explains {pair.usual_error:.1%}"
    )


def slight_scale(ours: Floats, theirs: Floats, noise: float) -> Change | None:
    """Rounding shrinks values a little, and by chance moves their scale a little too."""
    factor = _factor(ours, theirs)
    allowed = 0.02 + 2 * noise**2 + 6 * noise / np.sqrt(ours.size)
    is_scaled = size(theirs) and abs(factor - 1) > allowed
    return Change(f"are scaled by {factor:.2g}") if is_scaled else None
