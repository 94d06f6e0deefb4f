"""A vision tower on a backend: from the pixels of a view to the rows that its tokens get."""

import numpy as np

from ..quant import Array, Floats
from ..translation.projector import Projector
from .runner import NotFiniteError
from .whole import WholeRunner


class Encoder:
    def __init__(self, projector: Projector, backend: str, threads: int) -> None:
        self.projector = projector
        graphs = projector.config.graphs(projector.tensors)
        self._patches = WholeRunner(graphs.encoder, backend, threads)
        self._tokens = WholeRunner(graphs.projector, backend, threads)

    def __call__(self, pixels: Array) -> Floats:
        """For bytes [height, width, colour]. The projectors' results lie side by side."""
        tower = self.projector.config
        encoded = self._patches.run(tower.inputs(pixels, self.projector.tensors))
        projected = self._tokens.run({name: tower.merged(rows) for name, rows in encoded.items()})
        rows = np.concatenate(list(projected.values()), axis=1)
        if not np.isfinite(rows).all():
            raise NotFiniteError(
                f"{self.projector.name} computed NaN or infinity. "
                "Check its weights with `ggmlkit inspect --verify`."
            )
        order = tower.grid_of(pixels).order()
        return rows[np.argsort(order)]
