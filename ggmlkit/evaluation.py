"""Measuring a model: perplexity, distance from another model, and speed."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .arguments import checked
from .errors import Error, UsageError
from .host import Progress
from .model import Model
from .quant import Array
from .text.sampling import log_softmax

DEFAULT_WINDOW = 512
SPARE_TOKENS = 1024
BENCH_PROMPT, BENCH_DECODE, BENCH_RUNS = 256, 64, 3


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    stderr: float
    tokens: int  # that were scored
    chunks: int
    # With a reference model:
    reference_perplexity: float | None = None
    kl_mean: float | None = None
    kl_p99: float | None = None
    top1_agreement: float | None = None


def divergence(reference: Array, other: Array) -> float:
    """KL(reference || other) in nats, from log-probabilities."""
    return max(0.0, float((np.exp(reference) * (reference - other)).sum()))


def _predictions(model: Model, window: list[int]) -> Iterator[Array]:
    """Log-probabilities from the middle of a window on, up to those of its last token."""
    for logits in model.start()._advance(window[:-1], skip=len(window) // 2):
        yield from map(log_softmax, logits)


def _first_ids(model: Model, text: str, wanted: int | None) -> list[int]:
    """At least that many, if the text has them. Those near a cut may differ from the whole text's, and are spare."""
    characters = 4 * (wanted + SPARE_TOKENS) if wanted else len(text)
    while True:
        ids = model.tokenizer.encode(text[:characters], bos=True)
        if characters >= len(text) or len(ids) >= (wanted or 0) + SPARE_TOKENS:
            return ids
        characters *= 2


def _windows(model: Model, text: str, length: int, chunks: int | None) -> list[list[int]]:
    if length < 4 or (chunks is not None and chunks < 1):
        raise UsageError("perplexity needs at least one chunk of at least four tokens. Raise --chunks or --ctx.")
    model._require_room(length)
    ids, bos = _first_ids(model, text, chunks and chunks * length), model.tokenizer.encode("", bos=True)
    if len(ids) < length:
        raise Error(
            f"the text has {len(ids):,} tokens, and one window needs {length:,}. Give more text or a smaller --ctx."
        )
    starts = range(0, len(ids) - length + 1, length)[:chunks]
    return [bos + ids[start + len(bos) : start + length] for start in starts]


def _require_same_tokens(model: Model, reference: Model, text: str) -> None:
    sizes = [each.checkpoint.config["vocab_size"] for each in (model, reference)]
    sample = text[:10000]
    if sizes[0] != sizes[1] or (
        reference.checkpoint.vocabulary and model.tokenizer.encode(sample) != reference.tokenizer.encode(sample)
    ):
        raise Error(
            f"the two models have different vocabularies ({sizes[0]:,} and {sizes[1]:,} tokens), so their "
            "predictions cannot be compared. Choose a reference with the same tokenizer."
        )


@checked
def perplexity(
    model: Model,
    text: str,
    *,
    context: int | None = None,
    chunks: int | None = None,
    against: Model | None = None,
    progress: Progress | None = None,
) -> Perplexity:
    """As llama-perplexity measures it: disjoint windows, each starting with BOS, of which the back half is scored."""
    models = [model, against] if against else [model]
    length = min(DEFAULT_WINDOW, *(each.context_length for each in models)) if context is None else context
    windows = _windows(model, text, length, chunks)
    if against:
        _require_same_tokens(model, against, text)
    surprises, comparisons = [], []
    for done, window in enumerate(windows, 1):
        for target, ours, *others in zip(window[length // 2 + 1 :], *(_predictions(each, window) for each in models)):
            surprises.append(-ours[target])
            for theirs in others:
                comparisons.append((-theirs[target], divergence(theirs, ours), theirs.argmax() == ours.argmax()))
        if progress:
            progress(done, len(windows))
    value = _exp_mean(surprises)
    stderr = value * float(np.std(surprises)) / math.sqrt(max(1, len(surprises) - 1))
    result = Perplexity(value, stderr, tokens=len(surprises), chunks=len(windows))
    if not against:
        return result
    their_surprises, divergences, agreements = zip(*comparisons)
    return replace(
        result,
        reference_perplexity=_exp_mean(their_surprises),
        kl_mean=float(np.mean(divergences)),
        kl_p99=float(np.percentile(divergences, 99)),
        top1_agreement=float(np.mean(agreements)),
    )


def _exp_mean(surprises: Sequence[float]) -> float:
    return math.exp(min(700, float(np.mean(surprises))))  # beyond that, a float overflows


@dataclass(frozen=True)
class Speed:
    prompt_tps: float
    decode_tps: float


def bench(model: Model) -> Speed:
    """Tokens per second on a prompt, and on single steps from an empty cache. Each is the best of three."""
    size = model.checkpoint.config["vocab_size"]
    ids = np.random.default_rng(0).integers(size, size=min(BENCH_PROMPT, model.context_length)).tolist()
    state = model.start()

    def rate(feeds: Iterable[list[int]]) -> float:
        state.rewind(0)
        start = time.perf_counter()
        for tokens in feeds:
            state.feed(tokens)
        return len(state.tokens) / (time.perf_counter() - start)

    prompt = max(rate([ids]) for _ in range(BENCH_RUNS))
    return Speed(prompt, max(rate([token] for token in ids[:BENCH_DECODE]) for _ in range(BENCH_RUNS)))
