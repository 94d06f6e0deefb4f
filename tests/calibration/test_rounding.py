"""The codes of one matrix, given what its inputs and its outputs are like."""

from functools import partial

import numpy as np
import pytest

from ggmlkit.calibration import candidates, triangles
from ggmlkit.calibration.rounding import Covariance, Search, round_rows
from ggmlkit.calibration.tiers import round_in_tiers
from ggmlkit.quant import IQ4, LAYOUTS, LOW_BITS, MXFP4, int8_groups

TODAY = LAYOUTS["ggjt3"] | IQ4 | LOW_BITS
KINDS = [*TODAY.values(), *LAYOUTS["ggml"].values(), MXFP4, int8_groups(4)]
ONCE = Search(tries=3, passes=1)


def correlated(width, decay, seed=0):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(2000, width)) * decay ** np.arange(width)
    inputs = inputs @ random.normal(size=(width, width))
    covariance = inputs.T @ inputs
    return (covariance + 0.01 * covariance.trace() / width * np.eye(width)).astype("f4")


def rows(count=40):
    values = np.random.default_rng(1).normal(size=(count, 256)).astype(np.float32)
    values[3] = 0
    return values


def rounding(kind, covariance, search=ONCE, compiled=False):
    inputs = Covariance.of(covariance, kind.layout.group, kind.layout.span)
    return np.errstate(all="ignore")(
        partial(round_rows, kind, inputs=inputs, search=search, compiled=compiled)
    )


def loss(kind, blocks, covariance, outputs=None):
    errors = kind.decode(blocks) - rows(len(blocks))
    return np.vdot(errors @ covariance, errors if outputs is None else outputs @ errors)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.quantised], ids=str)
def test_outputs_change_less_than_with_the_nearest_codes(kind):
    covariance = correlated(256, 0.98)
    blocks = rounding(kind, covariance)(rows())
    assert loss(kind, blocks, covariance) < 0.49 * loss(kind, kind.encode(rows()), covariance)
    assert not kind.decode(blocks)[3].any()


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "iq2_xs"])
def test_each_step_of_the_search_gains(name):
    covariance = correlated(256, 0.99)
    kind = TODAY[name]
    searches = [Search(0, 0), Search(3, 0), Search(3, 1)]
    losses = [loss(kind, rounding(kind, covariance, each)(rows()), covariance) for each in searches]
    assert losses[2] < 0.99 * losses[1] < 0.96 * losses[0]


@pytest.mark.parametrize("name", ["q4_1", "iq4_nl", "iq3_xxs", "iq1_s", "tq2_0"])
def test_the_kernel_rounds_as_well_as_numpy(name):
    covariance = correlated(256, 0.99)
    kind = TODAY[name]
    fast, plain = (rounding(kind, covariance, compiled=each)(rows()) for each in (True, False))
    assert (fast == plain).mean() > 0.7
    assert loss(kind, fast, covariance) == pytest.approx(loss(kind, plain, covariance), rel=0.02)


@pytest.mark.parametrize("name", ["q2_k", "q4_k", "q4_1"])
def test_moving_a_groups_minimum_gains(name, monkeypatch):
    covariance = correlated(256, 0.99)
    kind = TODAY[name]
    moved = rounding(kind, covariance)(rows())
    low, high = candidates.end_moves(3)
    monkeypatch.setattr(candidates, "end_moves", lambda tries: (0 * low, high))
    fixed = rounding(kind, covariance)(rows())
    assert loss(kind, moved, covariance) < 0.97 * loss(kind, fixed, covariance)


def test_later_rows_make_up_for_earlier_ones():
    kind = TODAY["q4_0"]
    inputs, outputs = correlated(256, 0.99), correlated(200, 0.98, seed=2)
    alone = rounding(kind, inputs)
    together = round_in_tiers(kind, rows(200), outputs.copy(), 1 << 20, 8, alone)
    assert loss(kind, together, inputs, outputs) < 0.6 * loss(
        kind, alone(rows(200)), inputs, outputs
    )


def test_the_factors_are_those_of_float64():
    matrix = correlated(300, 0.99)
    lower = triangles.root(matrix)
    np.testing.assert_allclose(lower, triangles.small_root(matrix), atol=1e-4 * lower.max())
    right = matrix[:, :5]
    np.testing.assert_allclose(triangles.solved(lower, right), np.eye(300, 5), atol=1e-3)
