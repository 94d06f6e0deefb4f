"""What a family does to a query's scores, between its product with the keys and the softmax."""

from dataclasses import dataclass

from ..compiler.arrays import Arguments, Float, Matrix, Vector
from ..compiler.control import loop, when
from ..compiler.vectors import F32, I64, Value, Variable
from ..compiler.work import Work
from .functions import soft_capped

HIDDEN = float("-inf")
FIRST = 0
LAST = 1


@dataclass(frozen=True)
class Terms(Arguments):
    """Those that a layer lacks are zero, or have no columns."""

    cap: Float
    slopes: Vector
    sinks: Matrix
    relative: Matrix
    by_distance: Matrix  # the farthest first, as keys lie
    chosen: Matrix
    block: Value
    bounds: Matrix

    def adjust(self, work: Work, scores: Vector, token: Value, head: Value, first: Value) -> None:
        """The scores are those of the positions from `first` on."""
        position = work.position(token)
        with when(self.cap > 0):
            for n in work.across(scores.length):
                scores[n] = soft_capped(scores[n], self.cap)
        slope = self.slopes[head]
        with when(slope > 0):
            for n in work.across(scores.length):
                scores[n] -= slope * ((position - first).to(F32) - n.numbers())
        with when(self.relative.width > 0):
            self._add_relative(work, scores, token, head, position - first)
        with when(self.block > 0):
            self._hide_others(work, scores, self.chosen.row(token), position, first)

    def bound(self, token: Value, which: int) -> Value:
        """The first position that a token sees, or the last. 0 says nothing."""
        position = Variable(token.like(0))
        with when(self.bounds.width > 0):
            position.value = self.bounds.row(token)[token.like(which)].to(I64)
        return position.value

    def sink(self, token: Value, head: Value) -> Value:
        score = Variable(self.cap.like(HIDDEN))
        with when(self.sinks.width > 0):
            score.value = self.sinks[token, head]
        return score.value

    def _add_relative(
        self, work: Work, scores: Vector, token: Value, head: Value, distance: Value
    ) -> None:
        table = self.by_distance
        relative = self.relative.row(token).part(head * table.rows, table.rows)
        too_far = distance + 1 - table.width
        near = scores.between(too_far, scores.length)
        for n in work.across(near.length):
            total = Variable(near[n])
            for row in loop(table.rows):
                total.add_product(table[row, n + (0 - too_far).at_least(0)], relative[row])
            near[n] = total.value

    def _hide_others(
        self, work: Work, scores: Vector, chosen: Vector, position: Value, first: Value
    ) -> None:
        tail = (position + 1) // self.block * self.block
        with when(tail > chosen.length * self.block):
            gap = Variable(first.like(0))
            for number in loop(chosen.length):
                start = chosen[number].to(I64) * self.block
                scores.between(gap.value - first, start - first).fill(work.isa, HIDDEN)
                gap.value = start + self.block
            scores.between(gap.value - first, tail - first).fill(work.isa, HIDDEN)
