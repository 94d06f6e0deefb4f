import numpy as np
import pytest

from ggmlkit import Tensor
from ggmlkit.checkpoint.sources import Computed
from ggmlkit.checkpoint.views import PLUS_ONE, TRANSPOSED, regrouped
from ggmlkit.quant import BF16, F32, LAYOUTS

VIEWS = {
    "transposed": (TRANSPOSED, lambda x: x.T),
    "plus one": (PLUS_ONE, lambda x: x + 1),
    "regrouped": (
        regrouped(2, 3, 4),
        lambda x: x.reshape(-1, 2, 3, 4, 64).swapaxes(1, 2).reshape(x.shape),
    ),
}


def stored(kind):
    rows = kind.encode(np.random.default_rng(0).normal(size=(48, 64)).astype(np.float32))
    return Tensor((48, 64), kind, Computed(48, lambda start, stop: rows[start:stop]))


@pytest.mark.parametrize("kind", [F32, BF16, LAYOUTS["ggjt3"]["q4_0"]], ids=str)
@pytest.mark.parametrize("name", VIEWS)
def test_any_rows_of_a_view_are_numpys_and_undoing_it_gives_the_source_back(name, kind):
    (view, reference), tensor = VIEWS[name], stored(kind)
    viewed = view.apply(tensor)
    for start, stop in [(0, 1), (5, 37), (31, 48)]:
        np.testing.assert_array_equal(
            viewed.rows(start, stop), reference(tensor.numpy())[start:stop]
        )
    assert view.undo(viewed).source is tensor.source


def test_regrouping_leaves_quantised_rows_as_they_are():
    tensor = stored(LAYOUTS["ggjt3"]["q4_0"])
    assert regrouped(2, 3, 4).apply(tensor).raw(4, 8).tobytes() == tensor.raw(12, 16).tobytes()
