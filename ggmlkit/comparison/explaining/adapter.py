"""Where the reference is an adapter on its base: how much of that adapter does a model hold?

Rounding errors do not line up with the adapter, so over many weights they cancel.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.names import without_layer
from ...quant import BF16, Floats
from .changes import Change
from .rounding import Pair, sample_of, size

TOLERANCE = 0.1


class Share(NamedTuple):
    """Sums of products with the adapter's change, in units of the rounding's variance."""

    held: float  # of what the model adds to the base
    in_bf16: float  # of what a merge that was saved in bf16 adds
    whole: float  # of the change itself


def share_of(pair: Pair, ours: Floats, theirs: Floats, base: Tensor | None) -> Share | None:
    """`ours` and `theirs` are the pair's samples. None for a tensor that the adapter leaves."""
    if (
        base is None
        or base is pair.theirs
        or not base.shape == pair.theirs.shape == pair.ours.shape
    ):
        return None
    before = sample_of(base)
    change = (theirs - before).astype(np.float64)
    variance = (pair.usual_error * max(size(theirs), 1e-30)) ** 2
    merges = ours, BF16.decode(BF16.encode(theirs)), theirs
    share = Share(*(float(np.vdot(merge - before, change)) / variance for merge in merges))
    return share if share.whole and np.isfinite(share).all() else None


def _verdict(shares: list[Share]) -> Change | None:
    total = Share(*np.sum(shares, axis=0))
    times = total.held / total.whole
    margin = TOLERANCE + 5 / np.sqrt(total.whole)
    if total.in_bf16 / total.whole - margin <= times <= 1 + margin:
        return None
    if abs(times) < 2 * margin:
        return Change("lack the adapter, which was left out")
    if 2 * total.in_bf16 / total.whole - 2 * margin <= times <= 2 + 2 * margin and times > 1:
        return Change("have the adapter merged twice")
    return Change(f"have the adapter at {times:.1f} times its scale")


def changes(shares: Mapping[str, Share]) -> dict[str, Change]:
    """Each kind of tensor is judged in all its layers together, since a tool may skip a kind."""
    kinds = defaultdict(list)
    for name in shares:
        kinds[without_layer(name)].append(name)
    verdicts = {kind: _verdict([shares[name] for name in names]) for kind, names in kinds.items()}
    overall = _verdict(list(shares.values())) if shares else None
    is_partial = overall is None or "times" in overall.kind
    if overall and not (is_partial and None in verdicts.values()):
        return dict.fromkeys(shares, overall)
    return {name: verdict for kind, verdict in verdicts.items() if verdict for name in kinds[kind]}
