"""Triangular factors of covariances. NumPy's own work in float64, at a third of the speed."""

import numpy as np

from ..quant import Array
from .products import each_of, exact, shares

PANEL = 128


def _panels(count: int) -> list[slice]:
    return [slice(start, min(count, start + PANEL)) for start in range(0, count, PANEL)]


def small_root(matrices: Array) -> Array:
    """`root` in float64, of a matrix or of a stack."""
    backwards = matrices[..., ::-1, ::-1].astype(float)
    lower: Array = np.linalg.cholesky(backwards).mT[..., ::-1, ::-1]
    return lower


def root(matrix: Array, threads: int = 1) -> Array:
    """The lower triangular R for which R' R is the matrix."""
    lower = np.zeros_like(matrix)
    for rows in reversed(_panels(len(matrix))):
        later = lower[rows.stop :, : rows.stop]
        rest = matrix[rows, : rows.stop] - exact(later[:, rows].T, later, threads)
        own = small_root(rest[:, rows])
        lower[rows, : rows.start] = exact(
            np.linalg.inv(own.T).astype(rest.dtype), rest[:, : rows.start]
        )
        lower[rows, rows] = own
    return lower


def solved(lower: Array, right: Array, threads: int = 1) -> Array:
    """The X for which R' R X is `right`."""
    result = right.copy()
    panels = _panels(len(lower))
    inverses = [np.linalg.inv(lower[rows, rows]) for rows in panels]

    def substitute(columns: slice) -> None:
        x = result[:, columns]
        for rows, inverse in zip(panels[::-1], inverses[::-1]):
            x[rows] = exact(inverse.T, x[rows] - exact(lower[rows.stop :, rows].T, x[rows.stop :]))
        for rows, inverse in zip(panels, inverses):
            x[rows] = exact(inverse, x[rows] - exact(lower[rows, : rows.start], x[: rows.start]))

    each_of(substitute, shares(right.shape[1], len(lower) * right.size, threads), threads)
    return result


def diagonal_blocks(matrices: Array, size: int) -> Array:
    """[..., block, size, size]"""
    count = matrices.shape[-1] // size
    by_block = matrices.reshape(*matrices.shape[:-2], count, size, count, size)
    blocks: Array = np.einsum("...bibj->...bij", by_block)
    return blocks
