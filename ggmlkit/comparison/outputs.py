"""How far what a model computes lies from what a reference does, token by token."""

from collections.abc import Iterable

import numpy as np

from ..checkpoint import Checkpoint
from ..quant import Array
from ..translation import head_of


class Gaps:
    """By the measure of the model's head: for a language model, KL divergence in nats."""

    def __init__(self, model: Checkpoint) -> None:
        self._head = head_of(model)
        self._losses: list[float] = []
        self._agreements: list[bool] = []
        self.largest_difference = 0.0

    def add(self, reference: Array, other: Array) -> None:
        loss, agrees = self._head.distance(reference, other)
        self._losses.append(loss)
        self._agreements.append(agrees)
        difference = float(np.abs(reference - other).max())
        self.largest_difference = max(self.largest_difference, difference)

    def extend(self, references: Iterable[Array], others: Iterable[Array]) -> None:
        for reference, other in zip(references, others, strict=True):
            self.add(reference, other)

    @property
    def mean(self) -> float:
        return float(np.mean(self._losses))

    def percentile(self, share: float) -> float:
        return float(np.percentile(self._losses, share))

    @property
    def agreement(self) -> float:
        return float(np.mean(self._agreements))
