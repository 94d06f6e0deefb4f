"""`--check`: open what was written, and run it beside its source."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..checkpoint import Checkpoint
from ..checkpoint.names import ROPE_DIVISORS
from ..graph.batch import POSITIONS
from ..inference import Model
from ..nn.pooling import EmbeddingHead, RankingHead, degrees
from ..quant import Array
from ..text.tokenizer import Tokenizer
from ..translation import canonical_if_sound, embedder_of, runs
from . import searches
from .outputs import Gaps
from .tensors import arranged_like, comparable
from .vocabulary import can_encode, give_same_ids

# Long enough to show wrongly ordered Q and K rows, which look fine for the first twenty tokens.
TEXT = (
    "The keeper climbed the stairs at dusk, as she had done for 31 years, and lit the lamp. Far "
    'out, a boat turned for home.\n\n"Is it always so quiet?" the boy asked. She thought of the '
    "winter when the sea came over the wall, and of the café that was never rebuilt, and she said "
    "that it usually was."
)
# Written for this check, so no calibration has seen them.
PASSAGES = Path(__file__).with_name("passages.txt")
MOST_TOKENS = 128
FAITHFUL_KL = 0.01  # which nothing short of quantising should reach
KL_FOR_NO_BITS = 1000  # about ten times that of a small model, which minds rounding most


@dataclass(frozen=True)
class Check:
    """The figures are those of the model's head. One that does not run has none."""

    passed: bool
    same_tokens: bool
    max_logit_difference: float | None = None
    kl_mean: float | None = None
    top1_agreement: float | None = None
    angle_mean: float | None = None  # of an embedder: in degrees, from the source's vectors
    order_agreement: float | None = None  # of a reranker: the share of pairs in the same order


def _windows(source: Checkpoint, result: Checkpoint, texts: list[str]) -> list[Array]:
    contexts = [each.config["context_length"] for each in (source, result)]
    length = min(2 * MOST_TOKENS if len(texts) > 1 else MOST_TOKENS, *contexts)
    encoding = [each for each in (source, result) if can_encode(each.vocabulary)]
    if not encoding:
        return [np.random.default_rng(0).integers(source.config["vocab_size"], size=length)]
    tokenizer = Tokenizer(encoding[0].require_vocabulary())
    return [np.array(tokenizer.encode(text, bos=True)[:length]) for text in texts]


def _with_weights_of(source: Checkpoint, result: Checkpoint) -> Checkpoint:
    """What the result should compute, given its rounding: the source's settings on its tensors."""
    originals = comparable(source, result)
    tensors = {}
    for name, tensor in result.tensors.items():
        own = originals.get(name)
        if own and own.shape == tensor.shape and name != ROPE_DIVISORS:
            tensors[name] = tensor
    return source.replace(tensors=tensors)


def explicable_kl(bits: float | None) -> float:
    """The most that rounding to so many bits explains. Each bit quarters the squared error."""
    return FAITHFUL_KL if bits is None else 0.05 + KL_FOR_NO_BITS * 4**-bits


def _answers(model: Model, window: Array) -> Array:
    """One for each token, or for each of an embedder's texts."""
    rows = model.rows(window)
    return rows[window[POSITIONS] == 0] if model.checkpoint.config.get("pooling") else rows


def _with_figures(check: Check, gaps: Gaps) -> Check:
    if isinstance(gaps.head, EmbeddingHead):
        return replace(check, angle_mean=degrees(gaps.mean))
    if isinstance(gaps.head, RankingHead):
        return replace(check, order_agreement=gaps.agreement)
    return replace(check, kl_mean=gaps.mean, top1_agreement=gaps.agreement)


def check_result(
    source: Checkpoint, result: Checkpoint, *, bits: float | None, thorough: bool = False
) -> Check:
    """`bits` are those of the smallest type that anything was quantised to.

    A `thorough` check adds passages of several kinds, for figures that are fit to publish.
    """
    source = canonical_if_sound(source)
    result = canonical_if_sound(result)
    source = arranged_like(source, result)
    same_tokens = give_same_ids(source.vocabulary, result.vocabulary, TEXT, bos=True)
    if not (runs(source) and runs(result)):
        return Check(same_tokens, same_tokens)
    texts = [TEXT, *PASSAGES.read_text("utf-8").split("\n---\n")] if thorough else [TEXT]
    if embedder_of(source):
        windows = searches.packed_samples(source, texts)
        same_tokens = same_tokens and searches.are_packed_alike(windows, result, texts)
    else:
        windows = _windows(source, result, texts)

    before = Model(source, "numpy")
    after = Model(result, "numpy")
    gaps = Gaps(source)
    for window in windows:
        gaps.extend(_answers(before, window), _answers(after, window))
    passed = same_tokens and gaps.nats < explicable_kl(bits)
    if passed and gaps.nats >= FAITHFUL_KL:  # rounding could hide a wrong setting
        unexplained = Gaps(source)
        expected = Model(_with_weights_of(source, result), "numpy")
        unexplained.extend(_answers(expected, windows[0]), _answers(after, windows[0]))
        passed = unexplained.nats < FAITHFUL_KL
    return _with_figures(Check(passed, same_tokens, gaps.largest_difference), gaps)
