"""The step that chooses each token's experts."""

from ..compiler.arrays import Matrix, Vector, peak, summed
from ..compiler.control import loop, when
from ..compiler.vectors import F32, I64, Value, Variable
from ..compiler.work import Work
from . import functions
from .functions import LOWEST, exp

STRUCK_OUT = float("-inf")


def _take_largest(work: Work, left: Vector) -> Value:
    """The index of the first of the largest, which is then struck out."""
    lanes = work.isa.lanes
    largest = peak(work.isa, left, left[0])
    beyond = left.length.to(F32)
    first = Variable(beyond.splat(lanes))
    for n in work.across(left.length):
        found = left[n].equals(largest).select(n.numbers(), beyond)
        first.value = first.value.at_most(found.pick(lane % n.count for lane in range(lanes)))
    index = first.value.fold(Value.at_most).to(I64)
    left[index] = STRUCK_OUT
    return index


def _score(work: Work, scores: Vector, logits: Vector, sigmoid: bool) -> None:
    if sigmoid:
        for n in work.across(logits.length):
            scores[n] = functions.sigmoid(logits[n])
        return
    largest = peak(work.isa, logits, logits[0])
    for n in work.across(logits.length):
        scores[n] = exp(logits[n] - largest)
    share = 1 / summed(work.isa, scores.length, scores.__getitem__)
    for n in work.across(logits.length):
        scores[n] *= share


def _keep_best_groups(work: Work, merits: Vector, groups: Value, used: Value) -> None:
    """Its scratch memory follows the merits."""
    by_group = Matrix(merits.address, groups, merits.length // groups)
    strengths = Vector(by_group.end, groups)
    others = strengths.part(groups, by_group.width)
    for group in loop(groups):
        others.copy_from(work.isa, by_group.row(group))
        best = by_group[group, _take_largest(work, others)]
        strengths[group] = (best + peak(work.isa, others, others[0])).at_least(LOWEST)
    for _ in loop(used):
        _take_largest(work, strengths)
    for group in loop(groups):
        with when(strengths[group] > STRUCK_OUT):
            by_group.row(group).fill(work.isa, STRUCK_OUT)


def route(
    work: Work, out: Matrix, logits: Matrix, normalised: bool, gains: Vector, sigmoid: bool,
    biases: Vector, groups: Value, used_groups: Value,
) -> None:  # fmt: skip
    """The biases may be empty."""
    used = out.width // 2
    scores = work.spare(logits.width)
    merits = scores.part(logits.width, logits.width)
    is_grouped = used_groups < groups
    for token in work.tokens():
        chosen = out.row(token)
        shares = out.row(token).part(used, used)
        _score(work, scores, logits.row(token), sigmoid)
        for n in work.across(logits.width):
            merits[n] = (is_grouped | (biases.length > 0)).select(scores[n], logits[token, n])
        for n in work.across(biases.length):
            merits[n] += biases[n]
        # NaN counts as least, so the choice is sound whatever comes.
        for n in work.across(logits.width):
            merits[n] = (merits[n] > LOWEST).select(merits[n], LOWEST)
        with when(is_grouped):
            _keep_best_groups(work, merits, groups, used_groups)
        for slot in loop(used):
            expert = _take_largest(work, merits)
            chosen[slot] = expert.to(F32)
            shares[slot] = scores[expert]
        # A NaN among the others must still get through.
        total = 1 + 0 * summed(work.isa, scores.length, scores.__getitem__)
        if normalised:
            total *= summed(work.isa, used, shares.__getitem__) + 1e-20
        for slot in loop(used):
            shares[slot] *= gains[chosen[slot].to(I64)] / total
