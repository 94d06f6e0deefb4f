"""A model's forward pass as a graph of ops, and the backends that run one."""

from ..errors import UnsupportedError, UsageError
from ..host import can_compile
from .backend import Backend
from .reference import NumPyBackend
from .structure import Graph

__all__ = ["BACKENDS", "Backend", "Graph", "bind"]

BACKENDS = ("auto", "numpy", "jit")


def bind(graph: Graph, backend: str, threads: int, batch: int) -> Backend:
    if backend not in BACKENDS:
        raise UsageError(f"there is no backend {backend!r}. Choose one of {', '.join(BACKENDS)}.")
    graph = graph.pruned()
    if backend != "numpy":
        try:
            if not can_compile():
                raise ImportError("it is missing, or NUMBA_DISABLE_JIT is set")
            from .jit import JitBackend
        except ImportError as error:
            if backend == "jit":
                raise UnsupportedError(
                    f"the jit backend needs llvmlite: {error}. Install it, or use --backend numpy."
                ) from None
        else:
            return JitBackend(graph, threads, batch)
    return NumPyBackend(graph, batch)
