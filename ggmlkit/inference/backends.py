"""Choosing what runs a graph."""

from ..errors import UnsupportedError, UsageError
from ..graph import Graph
from ..graph.backend import Backend, NumPyBackend
from ..graph.passes import pruned
from ..host import can_compile

BACKENDS = ("auto", "numpy", "jit")


def _jit_backend(graph: Graph, threads: int, batch: int) -> Backend:
    if not can_compile():
        raise ImportError("it is missing, or GGMLKIT_DISABLE_JIT is set")
    from ..jit.backend import JitBackend

    return JitBackend(graph, threads, batch)


def bind(graph: Graph, backend: str, threads: int, batch: int) -> Backend:
    if backend not in BACKENDS:
        raise UsageError(f"there is no backend {backend!r}. Choose one of {', '.join(BACKENDS)}.")
    graph = pruned(graph)
    if backend == "numpy":
        return NumPyBackend(graph, batch)
    try:
        return _jit_backend(graph, threads, batch)
    except ImportError as error:
        if backend == "auto":
            return NumPyBackend(graph, batch)
        raise UnsupportedError(
            f"the jit backend needs llvmlite: {error}. Install it, or use --backend numpy."
        ) from None
