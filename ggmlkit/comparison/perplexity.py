"""`--perplexity`, and `--against` a reference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arguments import checked
from ..errors import Error, UsageError
from ..host import Progress
from ..inference import Model
from ..inference.context import Context
from ..quant import Floats
from ..text.sampling import log_softmax
from .outputs import Gaps
from .vocabulary import give_same_ids

DEFAULT_WINDOW = 512
SPARE_TOKENS = 1024
SAMPLE_CHARACTERS = 10000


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


def _predictions(model: Model, window: list[int]) -> Iterator[Floats]:
    """The logits from the middle of a window on, up to those that predict its last token."""
    return Context(model.runner).rows(window[:-1], skip=len(window) // 2)


def _first_ids(model: Model, text: str, wanted: int) -> list[int]:
    """Those near a cut may differ from the whole text's, so some are spare."""
    characters = 4 * (wanted + SPARE_TOKENS)
    while True:
        ids = model.tokenizer.encode(text[:characters], bos=True)
        if characters >= len(text) or len(ids) >= wanted + SPARE_TOKENS:
            return ids
        characters *= 2


def _windows(model: Model, text: str, length: int, chunks: int | None) -> list[list[int]]:
    if length < 4 or (chunks is not None and chunks < 1):
        raise UsageError(
            "perplexity needs at least one chunk of at least four tokens. Raise --chunks or --ctx."
        )
    ids = _first_ids(model, text, chunks * length if chunks else len(text))
    if len(ids) < length:
        raise Error(
            f"the text has {len(ids):,} tokens, and one window needs {length:,}. "
            "Give more text or a smaller --ctx."
        )
    bos = model.tokenizer.encode("", bos=True)
    starts = range(0, len(ids) - length + 1, length)[:chunks]
    return [bos + ids[start + len(bos) : start + length] for start in starts]


def _require_same_tokens(model: Model, reference: Model, text: str) -> None:
    ours = model.checkpoint
    theirs = reference.checkpoint
    sizes = ours.config["vocab_size"], theirs.config["vocab_size"]
    sample = text[:SAMPLE_CHARACTERS]
    if sizes[0] != sizes[1] or not give_same_ids(
        ours.vocabulary, theirs.vocabulary, sample, bos=False
    ):
        raise Error(
            f"the two models have different vocabularies ({sizes[0]:,} and {sizes[1]:,} tokens), "
            "so their predictions cannot be compared. Choose a reference with the same tokenizer."
        )


def _exp_mean(surprises: Sequence[float]) -> float:
    return math.exp(min(700, float(np.mean(surprises))))  # beyond that, a float overflows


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
    """As in llama-perplexity: disjoint windows that start with BOS, whose back half is scored."""
    models = [model, against] if against else [model]
    for each in models:
        each.runner.require_room(context or 0)
    if context is None:
        context = min(DEFAULT_WINDOW, *(each.context_length for each in models))
    windows = _windows(model, text, context, chunks)
    if against:
        _require_same_tokens(model, against, text)

    surprises = []
    their_surprises = []
    gaps = Gaps(model.checkpoint)
    for done, window in enumerate(windows, 1):
        predictions = [_predictions(each, window) for each in models]
        for target, ours, *others in zip(window[context // 2 + 1 :], *predictions):
            surprises.append(-log_softmax(ours)[target])
            for theirs in others:
                their_surprises.append(-log_softmax(theirs)[target])
                gaps.add(theirs, ours)
        if progress:
            progress(done, len(windows))

    value = _exp_mean(surprises)
    stderr = value * float(np.std(surprises)) / math.sqrt(max(1, len(surprises) - 1))
    result = Perplexity(value, stderr, tokens=len(surprises), chunks=len(windows))
    if not against:
        return result
    return replace(
        result,
        reference_perplexity=_exp_mean(their_surprises),
        kl_mean=gaps.mean,
        kl_p99=gaps.percentile(99),
        top1_agreement=gaps.agreement,
    )
