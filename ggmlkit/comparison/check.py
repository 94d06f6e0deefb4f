"""`--check`: open what was written, and run it beside its source."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..checkpoint import Checkpoint
from ..checkpoint.names import ROPE_DIVISORS
from ..inference import Model
from ..text.tokenizer import Tokenizer
from ..translation import canonical_if_sound, runs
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
    """The figures are None for an architecture that does not run."""

    passed: bool
    same_tokens: bool
    max_logit_difference: float | None = None
    kl_mean: float | None = None
    top1_agreement: float | None = None


def _windows(source: Checkpoint, result: Checkpoint, *, thorough: bool) -> list[list[int]]:
    contexts = [each.config["context_length"] for each in (source, result)]
    length = min(2 * MOST_TOKENS if thorough else MOST_TOKENS, *contexts)
    encoding = [each for each in (source, result) if can_encode(each.vocabulary)]
    if not encoding:
        return [
            np.random.default_rng(0).integers(source.config["vocab_size"], size=length).tolist()
        ]
    texts = [TEXT]
    if thorough:
        texts += PASSAGES.read_text("utf-8").split("\n---\n")
    tokenizer = Tokenizer(encoding[0].require_vocabulary())
    return [tokenizer.encode(text, bos=True)[:length] for text in texts]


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
    before = Model(source, "numpy")
    after = Model(result, "numpy")
    windows = _windows(source, result, thorough=thorough)
    gaps = Gaps(source)
    for ids in windows:
        gaps.extend(before.logits(ids), after.logits(ids))
    passed = same_tokens and gaps.mean < explicable_kl(bits)
    if passed and gaps.mean >= FAITHFUL_KL:  # rounding could hide a wrong setting
        unexplained = Gaps(source)
        expected = Model(_with_weights_of(source, result), "numpy")
        unexplained.extend(expected.logits(windows[0]), after.logits(windows[0]))
        passed = unexplained.mean < FAITHFUL_KL
    return Check(passed, same_tokens, gaps.largest_difference, gaps.mean, gaps.agreement)
