"""How likely some continuations of one prompt are."""

from collections.abc import Iterable, Sequence

from ..quant import Floats
from ..text.sampling import log_softmax
from .context import Context

FORK_BYTES = 1 << 28  # for all the copies of the prompt's cache


def _total(predictions: Iterable[Floats], ids: list[int]) -> float:
    return float(sum(log_softmax(logits)[token] for logits, token in zip(predictions, ids)))


def _alone(prompt: Context, ids: list[int]) -> float:
    """Of all but the first token, as is `_together`."""
    length = len(prompt.tokens)
    total = _total(prompt.rows(ids[:-1]), ids[1:])
    prompt.rewind(length)
    return total


def _together(prompt: Context, continuations: Sequence[list[int]]) -> list[float]:
    forks = {prompt.fork(): ids for ids in continuations}
    totals = dict.fromkeys(forks, 0.0)
    for step in range(max(map(len, continuations)) - 1):
        tokens = {fork: ids[step] for fork, ids in forks.items() if step + 1 < len(ids)}
        for fork, logits in Context.feed_together(tokens).items():
            totals[fork] += float(log_softmax(logits)[forks[fork][step + 1]])
    return list(totals.values())


def _with_prompt(context: Context, prompt: list[int], ids: list[int]) -> float:
    context.rewind(0)
    return _total(context.rows(prompt + ids[:-1], skip=len(prompt) - 1), ids)


def _after_prompt(
    context: Context, prompt: list[int], continuations: Sequence[list[int]]
) -> list[float]:
    """A pass serves a token of each of several continuations, or all of one: whichever is more."""
    first = log_softmax(context.feed(prompt))
    context.cache.states.save()
    totals = [float(first[ids[0]]) if ids else 0.0 for ids in continuations]
    affordable = FORK_BYTES // max(1, context.cache.nbytes)
    size = max(1, min(context.runner.backend.most_sequences, affordable))
    longer = [number for number, ids in enumerate(continuations) if len(ids) > 1]
    longer.sort(key=lambda number: len(continuations[number]))
    for start in range(0, len(longer), size):
        numbers = longer[start : start + size]
        group = [continuations[number] for number in numbers]
        if len(group) >= len(group[-1]):
            rests = _together(context, group)
        else:
            rests = [_alone(context, ids) for ids in group]
        for number, rest in zip(numbers, rests):
            totals[number] += rest
    return totals


def scores(context: Context, prompt: list[int], continuations: Sequence[list[int]]) -> list[float]:
    is_long = context.runner.graph.is_long

    def shares_prompt(ids: list[int]) -> bool:
        """With LongRoPE, a continuation that makes the text long changes how the prompt is read."""
        return is_long(len(prompt + ids[:-1])) == is_long(len(prompt))

    shared = iter(_after_prompt(context, prompt, list(filter(shares_prompt, continuations))))
    return [
        next(shared) if shares_prompt(ids) else _with_prompt(context, prompt, ids)
        for ids in continuations
    ]
