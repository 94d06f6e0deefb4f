import numpy as np
import pytest

import ggmlkit
from ggmlkit.conversion.recoding import Recoded
from ggmlkit.quant import BF16, F16, IQ4, LAYOUTS, MXFP4, int8_groups

TYPES = [
    *LAYOUTS["ggjt3"].values(),
    *LAYOUTS["ggml"].values(),
    LAYOUTS["ggjt1"]["q4_2"],
    BF16,
    int8_groups(64),
]
TYPES += [*IQ4.values(), MXFP4]


def recoded(values, kind, compiled):
    source = Recoded("weight", ggmlkit.Tensor.of(values), kind, compiled=compiled)
    return source.rows(0, len(values)).tobytes(), source.error


@pytest.mark.parametrize("kind", dict.fromkeys(TYPES), ids=lambda kind: f"{kind}-{kind.variant}")
def test_the_compiled_encoder_writes_numpys_bytes(kind):
    values = np.random.default_rng(0).standard_t(3, (67, 768)).astype(np.float32)
    values[1], values[2], values[3], values[4] = (
        0,
        -2.5,
        values[3] * 1e-6,
        np.round(values[4] * 2) / 2,
    )
    (fast, fast_error), (plain, error) = (
        recoded(values, kind, compiled) for compiled in (True, False)
    )
    assert fast == plain
    assert fast_error == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("kind", [F16, LAYOUTS["ggjt3"]["q4_0"], LAYOUTS["ggjt3"]["q4_k"]], ids=str)
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e9, -1e13, 1e16, 1e30])
def test_the_compiled_encoder_refuses_what_numpys_does(kind, bad):
    values = np.ones((64, 256), np.float32)
    values[30, 7] = bad
    with pytest.raises(ggmlkit.UnsupportedError, match="weight holds"):
        recoded(values, kind, compiled=True)
