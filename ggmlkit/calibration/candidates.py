"""The scales and minimums that are tried for a group, around its own."""

import numpy as np

from ..quant import Array, CodedType
from ..quant.digits import Digits
from ..quant.float8 import Float8Rows
from ..quant.layout import Layout
from ..quant.rules import ratio

END_MOVE = 0.25  # of a step

Fields = dict[str, Array]  # by their names in `Blocks`, each [row] or [try, row]


def _around(count: int) -> Array:
    return np.arange(-count, count + 1, dtype=np.float32)[:, None]


def end_moves(tries: int) -> tuple[Array, Array]:
    """Of a group's lowest value and its highest: every pair, in steps."""
    moves = END_MOVE * _around(-(-tries // 2))
    low, high = np.meshgrid(moves, moves)
    return low.reshape(-1, 1), high.reshape(-1, 1)


def _with_ends_moved(layout: Layout, own: Fields, tries: int) -> Fields:
    """A group with a minimum can move its lowest and its highest value separately."""
    low, high = end_moves(tries)
    stretches = 1 + (high - low) / ((1 << layout.codes.width) - 1)
    if "scales" not in own:
        return {
            "d": layout.as_stored(own["d"] * stretches),
            "m": layout.as_stored(own["m"] + low * own["d"]),
        }
    mins_in_step = ratio(own["d"] * own["scales"], own["m"])
    return {
        "scales": layout.nearest_scales(own["scales"] * stretches),
        "mins": layout.nearest_scales(own["mins"] - low * mins_in_step),
    }


def candidates(kind: CodedType, own: Fields, tries: int) -> Fields:
    """Of the fields that are the group's alone."""
    layout = kind.layout
    if isinstance(layout, Digits | Float8Rows) or layout.has_exponents:
        return {"d": own["d"][None].copy()}
    if isinstance(layout, Layout) and "m" in own:
        return _with_ends_moved(layout, own, tries)
    # So far apart, they move a typical weight by about a quarter of a step.
    spacing = 0.7 * 2**-kind.bits
    if "scales" not in own:
        return {"d": layout.as_stored(own["d"] * (1 + spacing * _around(tries)))}
    strides = np.maximum(abs(own["scales"]) * spacing, layout.scale_step)
    moves = _around(-(-tries // layout.scale_step)) * strides
    return {"scales": layout.nearest_scales(own["scales"] + moves)}


def steps_and_offsets(fields: Fields) -> tuple[Array, Array]:
    """A value is its code times the step, plus the offset. Each is [try, row]."""
    steps = fields["d"] * fields["scales"] if "scales" in fields else fields["d"]
    offsets = np.zeros_like(steps)
    if "m" in fields:
        offsets += -fields["m"] * fields["mins"] if "mins" in fields else fields["m"]
    return steps, offsets
