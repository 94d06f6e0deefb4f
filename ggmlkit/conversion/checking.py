"""`--check`: open what was written, and run it beside its source."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..architectures import canonical_if_sound, runs
from ..evaluation import divergence
from ..model import Model
from ..registry import Checkpoint
from ..text.sampling import log_softmax
from ..text.tokenizer import Tokenizer

# Long enough to show wrongly ordered Q and K rows, which look fine for the first twenty tokens.
TEXT = (
    "The keeper climbed the stairs at dusk, as she had done for 31 years, and lit the lamp. Far out, a boat "
    'turned for home.\n\n"Is it always so quiet?" the boy asked. She thought of the winter when the sea came '
    "over the wall, and of the café that was never rebuilt, and she said that it usually was."
)
PASSAGES = Path(__file__).with_name("passages.txt")  # written for this check, so no calibration has seen them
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


def _windows(source: Checkpoint, ids: list[int] | None, length: int, *, thorough: bool) -> list[list[int]]:
    if ids is None:
        return [np.random.default_rng(0).integers(source.config["vocab_size"], size=length).tolist()]
    if not thorough:
        return [ids[:length]]
    tokenizer = Tokenizer(source.require_vocabulary())
    passages = PASSAGES.read_text("utf-8").split("\n---\n")
    return [ids[:length], *(tokenizer.encode(passage, bos=True)[:length] for passage in passages)]


def check_result(source: Checkpoint, result: Checkpoint, *, quantised: bool, thorough: bool = False) -> Check:
    """A `thorough` check adds passages of several kinds, for figures that are fit to publish."""
    source, result = canonical_if_sound(source), canonical_if_sound(result)
    vocabularies = [each.vocabulary for each in (source, result) if each.vocabulary and each.vocabulary.kind != "other"]
    encodings = [
        Tokenizer(each).encode(TEXT, bos=True)
        for each in vocabularies
        if each.splits or each.scores or each.drops_spaces
    ]
    same_tokens = all(ids == encodings[0] for ids in encodings)
    if not (runs(source) and runs(result)):
        return Check(same_tokens, same_tokens)
    length = min(MOST_TOKENS * (2 if thorough else 1), *(each.config["context_length"] for each in (source, result)))
    models, positions = [Model(each, "numpy") for each in (source, result)], []
    for ids in _windows(source, encodings[0] if encodings else None, length, thorough=thorough):
        for before, after in zip(*(model.logits(ids) for model in models)):
            kl = divergence(log_softmax(before), log_softmax(after))
            positions.append((np.abs(before - after).max(), kl, before.argmax() == after.argmax()))
    differences, divergences, agreements = zip(*positions)
    kl_mean = float(np.mean(divergences))
    passed = same_tokens and (quantised or kl_mean < FAITHFUL_KL)
    return Check(passed, same_tokens, float(max(differences)), kl_mean, float(np.mean(agreements)))
