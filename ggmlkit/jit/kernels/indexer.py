"""The steps that choose which blocks of keys each token attends to."""

from ..compiler.arrays import Matrix, Vector, summed
from ..compiler.control import loop, round_up, when
from ..compiler.vectors import F32, I32, I64, Value, Variable
from ..compiler.work import Work
from .attention import QUERIES
from .panels import Panels

FLOAT_BITS = 31  # of a score, which is never negative, so its bits order it as an integer's do


def _cache(work: Work, element: str, layer: Value) -> Panels:
    return Panels(work, element, layer, layer.like(0), work.place(work.first).capacity)


def remember(work: Work, k: Matrix, element: str, layer: Value, block: Value) -> None:
    for token in work.tokens():
        length = work.position(token) + 1
        with when((length % block).equals(0)):
            _cache(work, element, layer).store_key(length // block - 1, k.row(token))


def _score(work: Work, totals: Vector, heads: Matrix, cache: Panels, tile: Value) -> None:
    """Its scratch memory follows the totals."""
    totals.fill(work.isa, 0)
    width = round_up(totals.length, cache.lanes)
    for first in loop(heads.rows, QUERIES - 1):
        count = (heads.rows - first).at_most(QUERIES - 1)
        scores = Matrix(totals.address + 4 * width, count, width)
        queries = Matrix(heads.row(first).address, count, heads.width)
        cache.score(scores, queries, first.like(0), tile)
        for row in loop(count):
            for n in work.across(totals.length):
                totals[n] += (scores[row, n] > 0).select(scores[row, n], 0)


def _count_from(work: Work, scores: Vector, least_bits: Value) -> Value:
    def ones(lanes: Value) -> Value:
        return (lanes.view(I32) >= least_bits).select(lanes.like(1), 0)

    return summed(work.isa, scores.length, lambda n: ones(scores[n])).to(I64)


def _take_best(work: Work, chosen: Vector, scores: Vector) -> None:
    """The least score that is taken is found bit by bit. Of its equals, the first are taken."""
    least = Variable(chosen.length.like(0).to(I32))
    for step in loop(chosen.length.like(FLOAT_BITS)):
        higher = least.value | (least.value.like(1) << (FLOAT_BITS - 1 - step).to(I32))
        is_enough = _count_from(work, scores, higher) >= chosen.length
        least.value = is_enough.select(higher, least.value)
    equals_left = Variable(chosen.length - _count_from(work, scores, least.value + 1))
    taken = Variable(chosen.length.like(0))
    for number in loop(scores.length):
        bits = scores[number].view(I32)
        is_equal = bits.equals(least.value) & (equals_left.value > 0)
        with when((bits > least.value) | is_equal):
            chosen[taken.value] = number.to(F32)
            taken.value += 1
            equals_left.value -= is_equal.select(number.like(1), 0)


def choose(
    work: Work, out: Matrix, q: Matrix, element: str, layer: Value, block: Value, size: Value,
    tile: Value,
) -> None:  # fmt: skip
    for token in work.tokens():
        whole = (work.position(token) + 1) // block
        for n in work.across(out.width):
            out[token, n] = n.numbers()
        with when(whole > out.width):
            scores = work.spare(whole)
            heads = Matrix(q.row(token).address, q.width // size, size)
            _score(work, scores, heads, _cache(work, element, layer), tile)
            _take_best(work, out.row(token), scores)
