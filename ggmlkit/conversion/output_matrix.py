"""Whether the usual type of the output matrix would ruin a model.

llama.cpp rounds a product's input to 8 bits, in blocks as long as those of the matrix's type. Where
the last hidden state has a few huge values, as GPT-2's has, that wipes out all the others.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..errors import Error
from ..graph import Graph, ops
from ..graph.ops.basic import times_transpose
from ..inference.context import Context
from ..inference.runner import NotFiniteError, Runner
from ..inference.sanity import frugal_backend, passages
from ..quant import F16, LAYOUTS, Array, CodedType, StorageType, int8_groups
from ..translation import build_graph, head_of

TOKENS = 32
LIKELIEST = 16  # of each token's successors. The others' rows are not rounded
# The mean KL that the output matrix may cost: about what the other matrices do, within limits.
KL_FOR_NO_BITS = 16
LEAST_KL = 0.01
MOST_KL = 0.05
ROOMIER = (LAYOUTS["ggjt3"]["q8_0"], F16)


class Raised(NamedTuple):
    name: str
    kind: StorageType
    reason: str


def _last_product(graph: Graph) -> ops.Product:
    return next(node for node in reversed(graph.nodes) if isinstance(node, ops.Product))


def _hidden_states(model: Checkpoint, graph: Graph, threads: int) -> Array:
    ids = np.random.default_rng(0).integers(model.config["vocab_size"], size=TOKENS).tolist()
    with suppress(Error):  # it has no tokenizer that serves
        ids = next(passages(model.require_vocabulary()))
    hidden = Graph({"hidden": _last_product(graph).x})
    runner = Runner(model, hidden, frugal_backend(hidden), threads, TOKENS)
    return Context(runner).feed_all(ids[: min(TOKENS, runner.context_length)])


def _likeliest_rows(matrix: Tensor, hidden: Array) -> Array:
    ranked = np.argsort(times_transpose(hidden, matrix), axis=1)
    return matrix.take(np.unique(ranked[:, -LIKELIEST:]).tolist()).astype(np.float32)


def _rounded(values: Array, kind: StorageType) -> Array:
    return kind.decode(kind.encode(values))


def _loss(model: Checkpoint, hidden: Array, rows: Array, kind: StorageType, plain: bool) -> float:
    exact = hidden @ rows.T
    inputs = _rounded(hidden, int8_groups(kind.block) if kind.quantised else kind)
    logits = inputs @ (_rounded(rows, kind) if plain else rows).T
    head = head_of(model)
    return float(np.mean([head.loss(*pair) for pair in zip(exact, logits)]))


def raised_output(
    model: Checkpoint, kinds: dict[str, CodedType], threads: int, *, is_calibrated: bool
) -> Raised | None:
    """`kinds` are the types that the mix has chosen.

    A plain conversion is too quick to run every model. It runs those that end in a LayerNorm, whose
    bias and mean let such values grow.
    """
    graph = build_graph(model)
    matrix = _last_product(graph).weight
    name = next((name for name in kinds if model.tensors[name] is matrix), None)
    is_suspect = isinstance(graph.names.get("result_norm"), ops.LayerNorm)
    if name is None or not (is_suspect or is_calibrated):
        return None
    usual = kinds[name]
    fewest_bits = min(kind.bits for kind in kinds.values())
    allowed = min(MOST_KL, max(LEAST_KL, KL_FOR_NO_BITS * 4**-fewest_bits))
    try:
        hidden = _hidden_states(model, graph, threads)
    except NotFiniteError:  # which a later step explains
        return None
    rows = _likeliest_rows(matrix, hidden)
    losses = {
        kind: _loss(model, hidden, rows, kind, not is_calibrated) for kind in (usual, *ROOMIER)
    }
    chosen = next((kind for kind, loss in losses.items() if loss <= allowed), usual)
    if chosen is usual:
        return None
    reason = (
        f"{name} is {chosen}, since the last hidden state has a few huge values. In {usual}, that "
        f"matrix alone would cost a KL of about {losses[usual]:.2f} in llama.cpp. "
        f"--tensor-type {name}={usual} overrules this."
    )
    return Raised(name, chosen, reason)
