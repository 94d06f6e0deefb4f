"""How fast the products' inner loops are when all that they read is in the cache.

Each rate is that of a 1.1b model that did nothing else. Where a measured rate is near it, the
processor's instructions bound that work, and memory does not.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
from setting import Bench, Row, result
from speed import as_on
from types_and_sets import with_peers

from ggmlkit.jit.compiler.routines import link, words
from ggmlkit.jit.kernels import activations, matmul, tiles
from ggmlkit.jit.kernels.unpacking import Weights
from ggmlkit.jit.runtime.program import aligned_zeros
from ggmlkit.quant import GGML_IDS, ggml_type

TYPES = ["q4_0", "q4_k", "iq4_xs", "q5_0", "q5_k", "q6_k", "q8_0", "iq2_xxs", "iq2_s", "iq3_s"]
TOKENS = 1, 8, 240
WEIGHTS = 1.03e9  # that 1.1b multiplies by each token
WIDTH, ROWS = 2048, 256

Loop = Callable[[], int]  # runs once, and returns its number of products


def _loop(outtype: str, tokens: int) -> Loop:
    kind = ggml_type(GGML_IDS[outtype])
    way = matmul.Arithmetic.of(Weights(kind), WIDTH, tokens)
    x = aligned_zeros((tokens, activations.row_bytes(WIDTH)), np.uint8)
    out = aligned_zeros((tokens, ROWS))
    sums, inputs = ((each.ctypes.data, each.strides[0]) for each in (out, x))
    if tokens <= matmul.FEW:
        (routine,) = way.kernels
        weights = np.tile(kind.encode(np.random.default_rng(0).normal(size=(8, WIDTH))), (32, 1))
        planes = np.array([weights.ctypes.data, weights.strides[0]])
        arguments = words(*sums, planes.ctypes.data, 0, ROWS, *inputs, tokens, WIDTH)
        products = ROWS * WIDTH * tokens
    else:
        routine = way.kernels[2]
        weights = planes = aligned_zeros((matmul.STAGING_BYTES,), np.uint8)
        arguments = words(*sums, weights.ctypes.data, *inputs, tokens, 0, tiles.DEPTH)
        products = way.rows_per_piece * tiles.DEPTH * tokens
    link([routine])

    def once(*_kept: object) -> int:
        routine(arguments)
        return products

    return partial(once, x, out, weights, planes)


def _rate(once: Loop) -> float:
    """The middle one of many runs, since threads also wait for Python's lock."""
    rates = []
    for _ in range(200):
        start = time.perf_counter()
        products = once()
        rates.append(products / (time.perf_counter() - start))
    return median(rates) / WEIGHTS


def _rates(threads: int, rounds: int) -> dict[str, list[float]]:
    loops = [[_loop(t, n) for _ in range(threads)] for t in TYPES for n in TOKENS]
    with ThreadPoolExecutor(threads) as pool:
        rates = [[sum(pool.map(_rate, each)) for each in loops] for _ in range(rounds)]
    return dict(zip(TYPES, np.median(rates, axis=0).reshape(len(TYPES), -1).tolist()))


def bounds(bench: Bench) -> Iterator[Row]:
    yield "The loops alone, tokens/s: for one, for eight, in a prompt", *with_peers()
    command = [sys.executable, __file__, str(bench.threads), str(bench.rounds)]
    found = [result(command, env=os.environ | as_on(name)) for name in with_peers()]
    for outtype in TYPES:
        yield outtype, *(", ".join(f"{rate:.0f}" for rate in each[outtype]) for each in found)


if __name__ == "__main__":
    print(json.dumps(_rates(*map(int, sys.argv[1:]))))
