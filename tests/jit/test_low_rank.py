import numpy as np
import pytest

from ggmlkit.jit.kernels import low_rank
from ggmlkit.quant import BF16, F16, F32


@pytest.mark.parametrize("storage", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize(("rows", "rank", "width"), [(1, 1, 16), (8, 16, 64), (19, 5, 112)])
def test_it_adds_what_numpy_does(storage, rows, rank, width):
    random = np.random.default_rng(0)
    values, up, down = (
        random.normal(size=shape).astype("f4")
        for shape in ((rows, width), (rank, rows), (rank, width))
    )
    stored = storage.encode(values)
    found = low_rank.plus_product(stored, storage, up.T, down)
    np.testing.assert_allclose(found, storage.decode(stored) + up.T @ down, atol=1e-5)
