"""How far what a model computes lies from what a reference does, token by token."""

import numpy as np

from ..checkpoint import Checkpoint
from ..quant import Array
from ..translation import head_of


class Gaps:
    """By the measure of the model's head: for a language model, KL divergence in nats."""

    def __init__(self, model: Checkpoint) -> None:
        self.head = head_of(model)
        self._losses: list[float] = []
        self._agreements: list[bool] = []
        self.largest_difference = 0.0

    def add(self, reference: Array, other: Array) -> None:
        self.extend(reference[None], other[None])

    def extend(self, references: Array, others: Array) -> None:
        for reference, other in zip(references, others, strict=True):
            self._losses.append(self.head.loss(reference, other))
            difference = float(np.abs(reference - other).max())
            self.largest_difference = max(self.largest_difference, difference)
        self._agreements += self.head.agreements(references, others).tolist()

    @property
    def nats(self) -> float:
        """The KL divergence that does about as much harm."""
        return self.head.nats * self.mean

    @property
    def mean(self) -> float:
        return float(np.mean(self._losses))

    def percentile(self, share: float) -> float:
        return float(np.percentile(self._losses, share))

    @property
    def agreement(self) -> float:
        return float(np.mean(self._agreements))
