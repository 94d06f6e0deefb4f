"""Running a graph whose rows all see each other, and so go in one batch."""

from collections.abc import Mapping

from ..graph import Batch, Graph, Span
from ..graph.backend import Backend
from ..graph.batch import POSITIONS
from ..quant import Array, Floats
from .backends import bind


class WholeRunner:
    """It grows when its rows are more than before: to a multiple of `step`."""

    def __init__(self, graph: Graph, backend: str, threads: int, step: int = 1) -> None:
        self._graph = graph
        self._choice = backend, threads
        self._step = step
        self._bound = step, bind(graph, backend, threads, step)

    @property
    def backend(self) -> Backend:
        return self._bound[1]

    def _backend_for(self, count: int) -> Backend:
        capacity, backend = self._bound
        if count > capacity:
            capacity = count + -count % self._step
            backend = bind(self._graph, *self._choice, capacity)
            self._bound = capacity, backend
        return backend

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Floats]:
        count = len(next(iter(inputs.values())))
        backend = self._backend_for(count)
        cache = backend.new_cache()
        cache.reserve(0, count)
        span = Span(cache, range(count), count)
        return backend.run(Batch({POSITIONS: span.places, **inputs}, [span], count))
