"""The fit of the drift against least squares in float64."""

import numpy as np
import pytest

from ggmlkit.calibration import statistics

WIDTH = 600


@pytest.mark.parametrize("tokens", [80, 300, 301, 1500])
def test_the_drift_is_fitted_alike_with_few_tokens_and_with_many(tokens):
    random = np.random.default_rng(tokens)
    x = random.standard_normal((tokens, WIDTH), np.float32)
    x[:, ::97] *= 50
    x[0, ::211] = 3000  # as the first token has
    x[:, 5] = 0
    drift = x @ random.standard_normal((WIDTH, 200), np.float32) / 100
    chunks = zip(np.array_split(x, 3), np.array_split(drift, 3))
    found = statistics.Statistics(chunks, tokens, threads=2).solution

    x = x.astype(float)
    damping = statistics.LEAST_DAMPING + statistics.DAMPING_FOR_DRIFT * WIDTH / tokens
    fit = np.linalg.solve(statistics.damped(x.T @ x, damping), x.T @ drift)
    wanted = statistics.CORRECTED_SHARE * fit
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)
