"""`--bench`: how fast a model reads a prompt, and decodes."""

import time
from dataclasses import dataclass

import numpy as np

from .context import Context
from .model import Model

PROMPT_TOKENS = 256
DECODED_TOKENS = 64
RUNS = 3


@dataclass(frozen=True)
class Speed:
    prompt_tps: float
    decode_tps: float


def _best_rate(context: Context, feeds: list[list[int]]) -> float:
    rates = []
    for _ in range(RUNS):
        context.rewind(0)
        start = time.perf_counter()
        for tokens in feeds:
            context.feed(tokens)
        rates.append(len(context.tokens) / (time.perf_counter() - start))
    return max(rates)


def bench(model: Model) -> Speed:
    """Tokens per second on a prompt, and on single steps from an empty cache."""
    count = min(PROMPT_TOKENS, model.context_length)
    ids = (
        np.random.default_rng(0)
        .integers(model.checkpoint.config["vocab_size"], size=count)
        .tolist()
    )
    context = Context(model.runner)
    steps = [[token] for token in ids[:DECODED_TOKENS]]
    return Speed(_best_rate(context, [ids]), _best_rate(context, steps))
