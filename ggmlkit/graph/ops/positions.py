"""The ops that tell a token its position."""

from dataclasses import dataclass

import numpy as np

from ...quant import BF16, Array, Floats
from ..batch import POSITIONS, Batch
from .basic import Gradients, Node


@dataclass(eq=False)
class Angles(Node):
    """The cosines, then the sines, of each position times each frequency, times an amplitude."""

    needs_every_token = True

    frequencies: Array
    amplitude: float = 1.0
    bf16: bool = False
    # LongRoPE: other frequencies serve all the positions of a sequence that is longer than this.
    training_length: int = 0
    long_frequencies: Array | None = None
    lag: int = 0  # each token has the angles of the position so far before it
    axes: Array | None = None  # for each frequency, whether time, row or column turns it

    def _width(self) -> int:
        return 2 * len(self.frequencies)

    def is_long(self, length: int) -> bool:
        return self.long_frequencies is not None and length > self.training_length

    def _positions(self, batch: Batch) -> Array:
        if self.axes is None or not any(span.pictures for span in batch.spans):
            return batch.column(POSITIONS) - self.lag
        coordinates = np.concatenate([span.coordinates(self.lag) for span in batch.spans])
        return coordinates[:, self.axes].astype(np.float32)

    def formula(self, batch: Batch) -> Array:
        frequencies = [
            self.long_frequencies if self.is_long(span.length) else self.frequencies
            for span in batch.spans
        ]
        angles = self._positions(batch) * np.array(frequencies, np.float32)
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.amplitude
        return BF16.decode(BF16.encode(table)) if self.bf16 else table


@dataclass(eq=False)
class Rope(Node):
    """Turns a pair of each head's first values by each angle: neighbours, or one from each half."""

    x: Node
    angles: Node
    head_size: int
    halves: bool = False

    def _width(self) -> int:
        assert self.angles.width <= self.head_size and self.x.width % self.head_size == 0
        return self.x.width

    def formula(self, batch: Batch, x: Array, table: Array) -> Array:
        cos, sin = np.split(table[:, None, :], 2, axis=2)
        pairs = cos.shape[2]
        if self.halves:
            first = slice(0, pairs)
            second = slice(pairs, 2 * pairs)
        else:
            first = slice(0, 2 * pairs, 2)
            second = slice(1, 2 * pairs, 2)
        heads = x.reshape(len(x), -1, self.head_size)
        turned = heads.copy()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., first] * sin + heads[..., second] * cos
        return turned.reshape(x.shape)

    def gradient(self, batch: Batch, g: Array, x: Array, table: Array) -> Gradients:
        """It is turned back."""
        cos, sin = np.split(table, 2, axis=1)
        yield self.x, self.formula(batch, g, np.concatenate([cos, -sin], axis=1))


@dataclass(eq=False)
class AddPositions(Node):
    """x plus the row of a learned table that belongs to each token's position."""

    needs_every_token = True

    x: Node
    table: Floats

    def formula(self, batch: Batch, x: Array) -> Array:
        total: Array = x + self.table[list(batch.inputs[POSITIONS])]
        return total

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, g


@dataclass(eq=False)
class Temperature(Node):
    """Queries that grow with the position, which keeps attention sharp in a long context."""

    needs_every_token = True

    x: Node
    strength: float
    period: int
    lead: int = 0  # is added to the position

    def formula(self, batch: Batch, x: Array) -> Array:
        periods = (batch.column(POSITIONS) + self.lead) // self.period
        scaled: Array = x * (1 + self.strength * np.log1p(periods))
        return scaled

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, self.formula(batch, g)


@dataclass(eq=False)
class SmoothTemperature(Node):
    """The same without steps: they grow with the logarithm of the length, from `floor` on."""

    needs_every_token = True
    x: Node
    strength: float
    floor: int

    def formula(self, batch: Batch, x: Array) -> Array:
        stretch = np.maximum((batch.column(POSITIONS) + 1) / self.floor, 1)
        scaled: Array = x * (1 + self.strength * np.log(stretch))
        return scaled

    def gradient(self, batch: Batch, g: Array, x: Array) -> Gradients:
        yield self.x, self.formula(batch, g)
