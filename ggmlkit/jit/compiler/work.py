"""What a step is told of its task. These records hold ints, or in a kernel `Value`s."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .arrays import Lanes, Matrix, Vector, across, record
from .control import loop
from .isa import InstructionSet
from .vectors import Value


class Place(NamedTuple):
    """Where one token of a batch stands."""

    position: Any
    begin: Any  # the positions of all the batch's tokens of its sequence
    end: Any
    cache: Any  # the address of a table of that sequence's keys and values
    capacity: Any  # of the cache, in positions
    states: Any  # the address of a table of its recurrent states


class Task(NamedTuple):
    piece: Any
    first: Any  # token of the batch
    stop: Any
    skipped: Any  # the tokens before those whose logits are wanted
    places: Any  # the address of a `Place` for each token
    scratch: Any  # the address of this thread's own memory


class Work:
    def __init__(self, isa: InstructionSet, task: Value) -> None:
        fields: tuple[Value, ...] = record(Task, task)
        self.isa = isa
        self.piece, self.first, self.stop, self.skipped, self._places, self.scratch = fields

    def place(self, token: Value) -> Place:
        return record(Place, self._places, token)

    def position(self, token: Value) -> Value:
        position: Value = self.place(token).position
        return position

    def tokens(self) -> Iterator[Value]:
        return loop(self.stop, 1, self.first)

    def across(self, count: Value, vectors: int = 1) -> Iterator[Lanes]:
        return across(self.isa, count, vectors)

    def cells(self, matrix: Matrix) -> Iterator[tuple[Value, Lanes]]:
        """All the columns of the task's tokens."""
        for token in self.tokens():
            for n in self.across(matrix.width):
                yield token, n

    def spare(self, length: Value) -> Vector:
        return Vector(self.scratch, length)
