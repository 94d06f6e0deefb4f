"""How likely some continuations of one prompt are."""

from collections.abc import Sequence
from itertools import compress

from ..text.sampling import log_softmax
from .state import State, feed_together

FORK_BYTES = 1 << 28  # for all the copies of the prompt's cache


def _alone(prompt: State, ids: list[int]) -> float:
    length = len(prompt._tokens)
    rows = (row for batch in prompt._advance(ids[:-1], skip=0) for row in batch)
    total = sum(log_softmax(row)[token] for row, token in zip(rows, ids[1:]))
    prompt.rewind(length)
    return float(total)


def _together(prompt: State, continuations: Sequence[list[int]]) -> list[float]:
    forks = {prompt._forked(): ids for ids in continuations}
    totals = dict.fromkeys(forks, 0.0)
    for step in range(max(map(len, continuations)) - 1):
        tokens = {state: ids[step] for state, ids in forks.items() if step + 1 < len(ids)}
        for state, logits in feed_together(tokens).items():
            totals[state] += float(log_softmax(logits)[forks[state][step + 1]])
    return list(totals.values())


def _with_prompt(state: State, prompt: list[int], ids: list[int]) -> float:
    state.rewind(0)
    rows = (row for batch in state._advance(prompt + ids[:-1], skip=len(prompt) - 1) for row in batch)
    return float(sum(log_softmax(row)[token] for token, row in zip(ids, rows)))


def _after_prompt(state: State, prompt: list[int], continuations: Sequence[list[int]]) -> list[float]:
    """A pass over the weights serves a token of each of several continuations, or all of one, whichever is more."""
    first = log_softmax(state.feed(prompt))
    state._cache.states.save()
    totals = [float(first[ids[0]]) if ids else 0.0 for ids in continuations]
    size = max(1, min(state._model._backend.most_sequences, FORK_BYTES // max(1, state._cache.nbytes)))
    longer = sorted((n for n, ids in enumerate(continuations) if len(ids) > 1), key=lambda n: len(continuations[n]))
    for start in range(0, len(longer), size):
        numbers = longer[start : start + size]
        group = [continuations[n] for n in numbers]
        rests = _together(state, group) if len(group) >= len(group[-1]) else [_alone(state, ids) for ids in group]
        for number, rest in zip(numbers, rests):
            totals[number] += rest
    return totals


def scores(state: State, prompt: list[int], continuations: Sequence[list[int]]) -> list[float]:
    """With LongRoPE, a continuation that makes the text long changes how the prompt is read, and cannot share it."""
    is_long = state._model._graph.is_long
    shares = [is_long(len(prompt + ids[:-1])) == is_long(len(prompt)) for ids in continuations]
    shared = iter(_after_prompt(state, prompt, list(compress(continuations, shares))))
    return [
        next(shared) if sharing else _with_prompt(state, prompt, ids) for ids, sharing in zip(continuations, shares)
    ]
