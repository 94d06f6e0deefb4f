"""Embeddings of the last few tokens together, found by hashing them."""

from dataclasses import dataclass

import numpy as np

from ...quant import Array
from ..batch import HISTORY, Batch
from .basic import Embed


@dataclass(eq=False, kw_only=True)
class NgramEmbed(Embed):
    """A row for each head, side by side.

    The first heads hash two tokens, the next three, and so on.

    An n-gram does not reach back over the `end` token, which stands in for all that it lacks.
    """

    multipliers: tuple[int, ...]  # of the token, and of each before it
    offsets: tuple[int, ...]  # each head's first row
    sizes: tuple[int, ...]  # and its number of rows
    end: int

    def _width(self) -> int:
        assert len(self.multipliers) <= HISTORY + 1
        return len(self.sizes) * self.table.width

    def formula(self, batch: Batch) -> Array:
        mixed = batch.tokens_back(0) * self.multipliers[0]
        has_ended = np.zeros(len(batch), bool)
        hashes = []
        for distance, multiplier in enumerate(self.multipliers[1:], 1):
            earlier = batch.tokens_back(distance)
            has_ended |= (earlier < 0) | (earlier == self.end)
            mixed = mixed ^ np.where(has_ended, self.end, earlier) * multiplier
            hashes.append(mixed)
        by_head = np.stack(hashes, axis=1).repeat(len(self.sizes) // len(hashes), axis=1)
        ids = by_head % self.sizes + self.offsets
        rows = self.table.take(ids.ravel().tolist()).astype(np.float32, copy=False)
        return rows.reshape(len(batch), self.width)
