"""Calibration's products against NumPy's in float64."""

import numpy as np
import pytest

from ggmlkit.calibration import products

SHAPES = [(200, 1100, 131), (97, 64, 700), (530, 576, 33), (1, 3000, 900), (3, 5, 7)]


def operands(rows, depth, width, order):
    """With a few large channels, as activations have, and in rows or columns of larger arrays."""
    random = np.random.default_rng(depth)
    left = random.standard_normal((rows + 3, depth + 5), np.float32)
    left[:, ::97] *= 50
    right = random.standard_normal((depth + 5, width + 3), np.float32)
    left, right = (np.asarray(side, order=order) for side in (left, right))
    return left[3:, 5:], right[5:, :width]


def error(found, left, right):
    wanted = left.astype(float) @ right.astype(float)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_products_keep_their_precision(shape, order):
    left, right = operands(*shape, order)
    assert error(products.exact(left, right), left, right) < 2e-6
    assert error(products.near(left, right), left, right) < 1.2e-4


@pytest.mark.parametrize("multiply", [products.exact, products.near])
def test_threads_share_a_product(multiply):
    left, right = operands(300, 1024, 700, "C")
    assert error(multiply(left, right, 3), left, right) < 1.2e-4


@pytest.mark.parametrize("value", [1.0, -3e7, 1e-9])
def test_no_sum_overflows(value):
    """A lone value has its group's largest code, and equal ones have the largest sum."""
    lone = np.eye(256, dtype=np.float32) * value
    equal = np.full((256, 256), value, np.float32)
    for matrix in (lone, equal):
        assert error(products.near(matrix, matrix), matrix, matrix) < 3e-4


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_its_results_alone(fault):
    left, right = (side.copy() for side in operands(200, 256, 100, "C"))
    left[7, 70] = right[200, 9] = fault
    with np.errstate(invalid="ignore"):
        is_finite = np.isfinite(products.near(left, right))
    assert not is_finite[7].any()
    assert not is_finite[:, 9].any()
    assert is_finite.sum() == 199 * 99


@pytest.mark.parametrize("threads", [1, 3])
def test_a_covariance_is_symmetric_and_adds_up(threads):
    x, drift = operands(150, 600, 40, "C")[0], operands(150, 40, 1, "C")[0]
    covariance, pull = np.zeros((600, 600), np.float32), np.zeros((600, 40), np.float32)
    for rows in (slice(100), slice(100, None)):
        products.add_lower_gram(covariance, x[rows], threads)
        products.add_near(pull, x[rows].T, drift[rows], threads)
    covariance = products.mirrored(covariance)
    assert (covariance == covariance.T).all()
    assert error(covariance, x.T, x) < 1.2e-4
    assert error(pull, x.T, drift) < 1.2e-4
