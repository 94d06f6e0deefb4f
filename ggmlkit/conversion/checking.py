"""`--check`: open what was written, and run it beside its source."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..architectures import canonical_if_sound, runs
from ..evaluation import divergence, log_softmax
from ..loading import load
from ..model import Model
from ..registry import Checkpoint
from ..text.tokenizer import Tokenizer

# Long enough to show wrongly ordered Q and K rows, which look fine for the first twenty tokens.
TEXT = (
    "The keeper climbed the stairs at dusk, as she had done for 31 years, and lit the lamp. Far out, a boat "
    'turned for home.\n\n"Is it always so quiet?" the boy asked. She thought of the winter when the sea came '
    "over the wall, and of the café that was never rebuilt, and she said that it usually was."
)
MOST_TOKENS = 128
FAITHFUL_KL = 0.01  # which nothing short of quantising should reach


@dataclass(frozen=True)
class Check:
    """The figures are None for an architecture that does not run."""

    passed: bool
    same_tokens: bool
    max_logit_difference: float | None = None
    kl_mean: float | None = None
    top1_agreement: float | None = None


def check_result(source: Checkpoint, path: Path, *, quantised: bool) -> Check:
    source, result = canonical_if_sound(source), canonical_if_sound(load(path))
    vocabularies = [each.vocabulary for each in (source, result) if each.vocabulary and each.vocabulary.kind != "other"]
    encodings = [Tokenizer(each).encode(TEXT, bos=True) for each in vocabularies if each.splits or each.scores]
    same_tokens = all(ids == encodings[0] for ids in encodings)
    if not (runs(source) and runs(result)):
        return Check(same_tokens, same_tokens)
    random = np.random.default_rng(0).integers(source.config["vocab_size"], size=MOST_TOKENS).tolist()
    ids = (encodings[0] if encodings else random)[
        : min(MOST_TOKENS, *(c.config["context_length"] for c in (source, result)))
    ]
    before, after = (Model(each, "numpy").logits(ids) for each in (source, result))
    kl = float(np.mean([divergence(log_softmax(a), log_softmax(b)) for a, b in zip(before, after)]))
    agreement = float(np.mean(before.argmax(axis=1) == after.argmax(axis=1)))
    passed = same_tokens and (quantised or kl < FAITHFUL_KL)
    return Check(passed, same_tokens, float(np.abs(before - after).max()), kl, agreement)
