"""A vision tower on a backend: from the pixels of a view to the rows that its tokens get."""

from collections.abc import Mapping

import numpy as np

from ..graph import Batch, Graph, Span
from ..graph.backend import Backend
from ..graph.batch import POSITIONS
from ..quant import Array, Floats
from ..translation.projector import Projector
from .backends import bind
from .runner import NotFiniteError


class _WholeRunner:
    """It takes all its rows in one batch, and grows when they are more than before."""

    def __init__(self, graph: Graph, backend: str, threads: int) -> None:
        self._graph = graph
        self._choice = backend, threads
        self._backend: Backend | None = None
        self._capacity = 0

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Floats]:
        count = len(next(iter(inputs.values())))
        if self._backend is None or count > self._capacity:
            self._backend = bind(self._graph, *self._choice, count)
            self._capacity = count
        cache = self._backend.new_cache()
        cache.reserve(0, count)
        span = Span(cache, range(count), count)
        return self._backend.run(Batch({**inputs, POSITIONS: span.places}, [span], count))


class Encoder:
    def __init__(self, projector: Projector, backend: str, threads: int) -> None:
        self.projector = projector
        graphs = projector.config.graphs(projector.tensors)
        self._patches = _WholeRunner(graphs.encoder, backend, threads)
        self._tokens = _WholeRunner(graphs.projector, backend, threads)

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
