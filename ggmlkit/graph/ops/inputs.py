"""The nodes that bring in values from outside the graph: patches, and what became of pictures."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...quant import Array
from ..batch import Batch, Shown
from .basic import Node


@dataclass(eq=False)
class _Given(Node):
    needs_every_token = True
    count: int

    def _width(self) -> int:
        return self.count

    def _of_pictures(self, batch: Batch, values: Array) -> Iterator[tuple[Shown, Array, Array]]:
        """Each picture, its tokens' part of the values, and their rows."""
        for span, own in zip(batch.spans, np.split(values, len(batch.spans))):
            for shown, tokens, rows in span.overlaps():
                yield shown, own[tokens], rows


@dataclass(eq=False)
class Input(_Given):
    name: str

    def formula(self, batch: Batch) -> Array:
        rows: Array = batch.inputs[self.name]
        return rows


@dataclass(eq=False)
class PictureRows(_Given):
    """`count` values of each picture token's row, from `start` on. Text has zeros."""

    start: int

    def formula(self, batch: Batch) -> Array:
        values = np.zeros((len(batch), self.count), np.float32)
        for _, own, rows in self._of_pictures(batch, values):
            own[:] = rows[:, self.start : self.start + self.count]
        return values


@dataclass(eq=False)
class IsText(_Given):
    """Ones for text, and zeros for a picture."""

    def formula(self, batch: Batch) -> Array:
        values = np.ones((len(batch), self.count), np.float32)
        for _, own, _ in self._of_pictures(batch, values):
            own[:] = 0
        return values


@dataclass(eq=False)
class PictureBounds(_Given):
    """The `bounds` of an attention in which a picture's tokens all see each other."""

    count: int = 2

    def formula(self, batch: Batch) -> Array:
        values = np.zeros((len(batch), self.count), np.float32)
        for shown, own, _ in self._of_pictures(batch, values):
            own[:, 1] = shown.stop - 1
        return values
