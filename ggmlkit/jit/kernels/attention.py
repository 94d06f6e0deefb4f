"""Attention. Both of its products are the float tile of a matrix product.

A few tokens would give work to only as many threads as there are key/value heads. So the positions
are cut into parts. Each gives every query head a partial result, and `merge` adds those up:

    | weighted values | largest score | sum of weights |
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..compiler.arrays import Arguments, Float, Matrix, Vector, peak
from ..compiler.control import ceil_div, loop, round_up, when
from ..compiler.vectors import F32, Value, Variable, zeros
from ..compiler.work import Work
from .functions import LOWEST, exp
from .panels import Panels, panel_lanes
from .score_terms import FIRST, HIDDEN, LAST, Terms

QUERIES = 12  # that go through the cache together
SHORTEST_PART = 256  # positions
PIECES = 32  # of a decoding step, where the context is long enough


def scratch_bytes(size: int, lanes: int, capacity: int) -> int:
    return 4 * QUERIES * (2 * (size + lanes) + capacity)


@dataclass(frozen=True)
class Layer(Arguments):
    number: Value  # of its cache
    ring: Value  # the most positions that this holds
    key_size: Value
    value_size: Value
    window: Value
    chunked: Value
    parts: Value

    def oldest_seen(self, work: Work, position: Value) -> Value:
        """The start of the first panel that a position may see."""
        lanes = panel_lanes(work.isa)
        return (position + 1 - self.window).at_least(0) // lanes * lanes

    def first_seen(self, position: Value) -> Value:
        return position - (self.chunked > 0).select(position % self.window, self.window - 1)

    def part_starts(self, work: Work, token: Value) -> tuple[Value, Value]:
        """Where the first part starts, and how long each is.

        That depends on nothing but the sequence itself.
        """
        place = work.place(token)
        oldest = self.oldest_seen(work, place.begin)
        length = round_up(ceil_div(place.end - oldest, self.parts), panel_lanes(work.isa))
        return oldest, length.at_least(SHORTEST_PART)


class _Part(NamedTuple):
    """A task's piece: the positions `begin` to `end` of one key/value head of one sequence."""

    cache: Panels
    number: Value
    begin: Value
    end: Value

    @classmethod
    def of(cls, work: Work, element: str, layer: Layer) -> "_Part":
        place = work.place(work.first)
        slots = place.capacity.at_most(layer.ring)
        cache = Panels(work, element, layer.number, work.piece // layer.parts, slots)
        number = work.piece % layer.parts
        oldest, length = layer.part_starts(work, work.first)
        begin = oldest + number * length
        return cls(cache, number, begin, (begin + length).at_most(place.end))


def remember(work: Work, k: Matrix, v: Matrix, element: str, latent: bool, layer: Layer) -> None:
    """A part stores those of its own positions.

    Another may pass over their slots, but gives them no weight.
    """
    part = _Part.of(work, element, layer)
    head = part.cache.head
    for token in work.tokens():
        position = work.position(token)
        with when((position >= part.begin) & (position < part.end)):
            key = k.row(token).part(head * layer.key_size, layer.key_size)
            part.cache.store_key(position, key)
            if not latent:
                value = v.row(token).part(head * layer.value_size, layer.value_size)
                part.cache.store_value(position, value)


def _to_odds(
    work: Work, scores: Vector, start: Value, stop: Value, sink: Value
) -> tuple[Value, Value]:
    """Exponentials within the range and zeros outside. Returns the largest score, and their sum."""
    isa = work.isa
    seen = scores.part(start, stop - start)
    largest = peak(isa, seen, sink.at_least(LOWEST))
    total = Variable(zeros(sink, F32, isa.lanes))
    for n in work.across(seen.length):
        seen[n] = odds = exp(seen[n] - largest)
        total.value += odds.padded(isa.lanes)
    scores.part(0, start).fill(isa, 0)
    scores.part(stop, scores.length - stop).fill(isa, 0)
    return largest, total.value.sum() + exp(sink - largest)


def attend(
    work: Work, out: Matrix, q: Matrix, element: str, latent: bool, layer: Layer, sharing: Value,
    scale: Float, terms: Terms, tile: Value,
) -> None:  # fmt: skip
    """A head's queries are numbered by token, `sharing` to each, and taken a few at a time."""
    part = _Part.of(work, element, layer)
    lanes = part.cache.lanes
    size = layer.value_size

    def query(number: Value) -> tuple[Value, Value, Vector]:
        """Its token, its head, and its partial result."""
        token = number // sharing
        head = part.cache.head * sharing + number % sharing
        start = (head * layer.parts + part.number) * (size + 2)
        return token, head, out.row(token).part(start, size)

    def last_seen(token: Value) -> Value:
        return work.position(token).at_least(terms.bound(token, LAST))

    last = (part.begin < part.end).select(work.stop, work.first) * sharing
    for first in loop(last, QUERIES, work.first * sharing):
        count = (last - first).at_most(QUERIES)
        # Together they see `length` positions from `oldest` on. That is never none, so the tile
        # writes `mixed`.
        oldest = layer.oldest_seen(work, work.position(first // sharing))
        oldest = oldest.at_least(terms.bound(first // sharing, FIRST) // lanes * lanes)
        oldest = oldest.at_most((part.end - 1) // lanes * lanes).at_least(part.begin)
        newest = last_seen((first + count - 1) // sharing)
        length = ((newest + 1).at_most(part.end) - oldest).at_least(1)
        scores = Matrix(work.scratch, count, round_up(length, lanes))
        mixed = Matrix(scores.end, count, round_up(size, lanes))
        queries = Matrix(mixed.end, count, layer.key_size)
        for row in loop(count):
            token, head, _ = query(first + row)
            for n in work.across(queries.width):
                queries[row, n] = q[token, n + head * queries.width] * scale
        part.cache.score(scores, queries, oldest, tile)
        for row in loop(count):
            token, head, result = query(first + row)
            first_seen = layer.first_seen(work.position(token)).at_least(terms.bound(token, FIRST))
            stop = (last_seen(token) + 1 - oldest).at_least(0).at_most(length)
            start = (first_seen - oldest).at_least(0).at_most(stop)
            own = scores.row(row).part(0, length)
            terms.adjust(work, own.part(start, stop - start), token, head, oldest + start)
            sink = part.number.equals(0).select(terms.sink(token, head), HIDDEN)
            result[size], result[size + 1] = _to_odds(work, own, start, stop, sink)
        if latent:
            part.cache.weigh_keys(mixed, scores, oldest, length, size, layer.key_size)
        else:
            part.cache.weigh(mixed, scores, oldest, length, tile)
        for row in loop(count):
            query(first + row)[2].copy_from(work.isa, mixed.row(row))


def merge(work: Work, out: Matrix, partials: Matrix, layer: Layer) -> None:
    size = layer.value_size
    for token in work.tokens():
        oldest, length = layer.part_starts(work, token)
        used = ceil_div(work.place(token).end - oldest, length)
        shares = work.spare(used)
        for head in loop(out.width // size):
            start = partials.row(token).address + 4 * head * layer.parts * (size + 2)
            results = Matrix(start, used, size + 2)
            largest = Variable(results.row(0)[size])
            total = Variable(zeros(size, F32, 0))
            for part in loop(used):
                largest.value = largest.value.at_least(results[part, size])
            for part in loop(used):
                shares[part] = exp(results[part, size] - largest.value)
                total.add_product(shares[part], results[part, size + 1])
            for n in work.across(size):
                mixed = Variable(zeros(size, F32, n.count))
                for part in loop(used):
                    mixed.add_product(results[part, n], shares[part])
                out[token, n + head * size] = mixed.value * (1 / total.value)
