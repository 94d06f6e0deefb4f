"""Choosing the next token.

The generator and the float32 sums are llama2.c's, so its seeds give its text.
"""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import UsageError
from ..quant import Array, Floats

_MASK = (1 << 64) - 1
_RANGES = {
    "top_k": "0 or more",
    "min_p": "0 to 1",
    "repeat_penalty": "a number above 0",
    "repeat_last_n": "-1 or more",
}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 is off
    top_p: float = 0.9  # 0 and 1 are off
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # -1 is the whole context
    seed: int = 0  # 0 takes the clock

    def __post_init__(self) -> None:
        limits = {
            "temperature": math.isfinite(self.temperature),
            "top_k": 0 <= self.top_k < math.inf,
            "top_p": math.isfinite(self.top_p),
            "min_p": 0 <= self.min_p <= 1,
            "repeat_penalty": 0 < self.repeat_penalty < math.inf,
            "repeat_last_n": self.repeat_last_n >= -1,
        }
        for name, sound in limits.items():
            if not sound:
                raise UsageError(
                    f"{name} cannot be {getattr(self, name)}. Give "
                    f"{_RANGES.get(name, 'a finite number')}."
                )


class Candidates(NamedTuple):
    ids: Array
    odds: Floats  # probabilities, which sum to less than 1 once some are dropped

    def keep(self, which: Array | slice) -> "Candidates":
        return Candidates(self.ids[which], self.odds[which])

    def likeliest_first(self) -> "Candidates":
        return self.keep(np.argsort(-self.odds, kind="stable"))


def draws(seed: int) -> Iterator[np.float32]:
    """xorshift*, as numbers from 0 up to 1."""
    state = (seed & _MASK) or time.time_ns() & _MASK
    while True:
        state ^= state >> 12
        state ^= state << 25 & _MASK
        state ^= state >> 27
        yield np.float32(((state * 0x2545F4914F6CDD1D & _MASK) >> 40) / 2**24)


def penalised(logits: Floats, seen: Array | list[int], penalty: float) -> Floats:
    logits = logits.copy()
    with np.errstate(all="ignore"):
        logits[seen] = np.nan_to_num(
            np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        )
    return logits


def softmax(logits: Floats, temperature: float) -> Candidates:
    with np.errstate(over="ignore"):
        scaled = logits / np.float32(max(temperature, 1e-20))
        scaled = scaled if np.isfinite(scaled.max()) else np.nan_to_num(scaled)
        odds = np.exp(scaled - scaled.max())
    return Candidates(np.arange(len(odds)), odds / odds.cumsum()[-1])


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result


def top_k(candidates: Candidates, count: int) -> Candidates:
    if not 0 < count < len(candidates.ids):
        return candidates
    threshold = np.partition(candidates.odds, -count)[-count]
    best = candidates.keep(candidates.odds >= threshold).likeliest_first().keep(slice(count))
    return best._replace(odds=best.odds / best.odds.sum())


def top_p(candidates: Candidates, mass: float) -> Candidates:
    """The fewest of the likeliest that together pass `mass`.

    The hopeless are dropped before sorting.
    """
    if mass in (0, 1) or len(candidates.ids) == 1:
        return candidates
    floor = min(np.float32(1 - np.float32(mass)) / (len(candidates.ids) - 1), candidates.odds.max())
    best = candidates.keep(candidates.odds >= floor).likeliest_first()
    return best.keep(slice(np.searchsorted(best.odds.cumsum(), np.float32(mass), side="right") + 1))


def min_p(candidates: Candidates, share: float) -> Candidates:
    if share:
        return candidates.keep(candidates.odds >= share * candidates.odds.max())
    return candidates


class Sampler:
    def __init__(self, settings: Sampling, suppressed: Sequence[int] = ()) -> None:
        self._settings = settings
        self._suppressed = np.array(suppressed, np.intp)
        self._draws = draws(settings.seed)
        self.begin()

    def begin(self) -> None:
        """From here on, each history is the last one and more."""
        self._seen = np.zeros(0, bool)
        self._counted = 0

    def _recent(self, history: Sequence[int], size: int) -> Array | list[int]:
        if self._settings.repeat_last_n >= 0:
            return list(set(history[max(0, len(history) - int(self._settings.repeat_last_n)) :]))
        self._seen = self._seen if self._counted else np.zeros(size, bool)
        self._seen[list(history[self._counted :])] = True
        self._counted = len(history)
        return self._seen

    def __call__(self, logits: Floats, history: Sequence[int]) -> int:
        settings = self._settings
        if settings.repeat_penalty != 1:
            logits = penalised(logits, self._recent(history, len(logits)), settings.repeat_penalty)
        if self._suppressed.size:
            logits = logits.copy()
            logits[self._suppressed] = -np.inf
        if settings.temperature <= 0:
            return int(logits.argmax())
        candidates = top_k(softmax(logits, settings.temperature), int(settings.top_k))
        candidates = top_p(
            candidates, settings.top_p if 0 <= settings.top_p <= 1 else Sampling.top_p
        )
        candidates = min_p(candidates, settings.min_p)
        sums = candidates.odds.cumsum()
        point = next(self._draws) * (sums[-1] if len(sums) < len(logits) else 1)
        return int(candidates.ids[min(np.searchsorted(sums, point, side="right"), len(sums) - 1)])
