"""Tuning the scales of rounded matrices, end to end."""

import numpy as np
import pytest
from support import DEMO, divergence, like, written

from ggmlkit.calibration import tuning
from ggmlkit.calibration.effort import EFFORTS
from ggmlkit.checkpoint import Tensor
from ggmlkit.checkpoint.sources import Computed
from ggmlkit.quant import IQ4, LAYOUTS, LOW_BITS

TYPES = LAYOUTS["ggjt3"] | IQ4 | LOW_BITS


@pytest.fixture
def calibrated(monkeypatch, tmp_path):
    def convert(model, steps, name="out", **options):
        brief = EFFORTS["low"]._replace(tokens=512, tuning_steps=steps)
        monkeypatch.setitem(EFFORTS, "high", brief)
        options = {"outtype": "q4_0", "calibrate": "auto", "calibration_effort": "high"} | options
        return written(model, tmp_path / f"{name}{steps}.gguf", threads=1, **options)

    return convert


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q2_k", "q6_k", "iq2_xs", "iq1_m", "iq3_s"])
def test_a_factor_goes_into_the_scales_and_leaves_the_codes(name):
    kind = TYPES[name]
    raw = kind.encode(np.random.default_rng(0).normal(size=(3, 512)).astype(np.float32))
    matrix = Tensor((3, 512), kind, Computed(3, lambda start, stop: raw[start:stop]))
    factors = np.float32([1, 2, 0.5])
    stretched = tuning._stretched(matrix, factors)
    np.testing.assert_array_equal(stretched.numpy(), matrix.numpy() * factors[:, None])
    np.testing.assert_array_equal(stretched.raw(0, 1), raw[:1])


def test_a_trained_model_comes_closer_on_other_text(calibrated, tmp_path):
    source = written(DEMO, tmp_path / "f16.gguf", outtype="f16")
    tuned, untuned = (calibrated(source, steps, outtype="q2_k") for steps in (16, 0))
    assert divergence(source, tuned) < 0.95 * divergence(source, untuned)


def test_after_a_stop_it_gives_the_same_bytes_without_a_step_again(calibrated):
    model = like("qwen3.5-moe", embedding_length=64)
    wanted = calibrated(model, 3, "clean").read_bytes()
    steps = []

    def stop_once(stage, done, total):
        if "tuning" in stage:
            steps.append(done)
            if steps == [0, 1]:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrated(model, 3, stage_progress=stop_once)
    resumed = calibrated(model, 3, stage_progress=stop_once)
    assert steps == [0, 1, 1, 2, 3]
    assert resumed.read_bytes() == wanted
