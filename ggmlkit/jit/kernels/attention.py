"""Attention. The cache is kept in panels, so both of its products are the float tile of a matrix
product.

keys:   [head, slot // lanes, dimension, slot % lanes]
values: [head, dimension // lanes, slot, dimension % lanes]      where lanes is the width of a panel

A position's slot is the position itself, until a layer with a window has filled its ring and starts
again.

A few tokens would give work to only as many threads as there are key/value heads. So the positions
are cut into parts. Each gives every query head a partial result, | weighted values | largest score
| sum of weights |, and `merge` adds those up.
"""

from dataclasses import dataclass

from ..compiler.arrays import Float, Matrix, Vector, peak
from ..compiler.control import as_long_as, ceil_div, loop, round_up, when
from ..compiler.isa import InstructionSet
from ..compiler.routines import call
from ..compiler.vectors import F32, I64, Value, Variable, zeros
from ..compiler.work import Place, Work
from .functions import LOWEST, exp, soft_capped
from .tiles import tile_shape

QUERIES = 12  # that go through the cache together
SHORTEST_PART = 256  # positions
PIECES = 32  # of a decoding step, where the context is long enough


def panel_lanes(isa: InstructionSet) -> int:
    return tile_shape(isa, int8=False)[0] * isa.lanes


def cache_shapes(heads: int, size: int, lanes: int, capacity: int) -> list[tuple[int, ...]]:
    return [
        (heads, capacity // lanes, size, lanes),
        (heads * ceil_div(size, lanes), capacity, lanes),
    ]


def scratch_bytes(size: int, lanes: int, capacity: int) -> int:
    return 4 * QUERIES * (2 * (size + lanes) + capacity)


def _oldest_seen(isa: InstructionSet, position: Value, window: Value) -> Value:
    """The start of the first panel that a position sees."""
    return (position + 1 - window).at_least(0) // panel_lanes(isa) * panel_lanes(isa)


def _part_starts(
    isa: InstructionSet, place: Place, window: Value, parts: Value
) -> tuple[Value, Value]:
    """Where the first part starts, and how long each is.

    That depends on nothing but the sequence itself.
    """
    oldest = _oldest_seen(isa, place.begin, window)
    return oldest, round_up(ceil_div(place.end - oldest, parts), panel_lanes(isa)).at_least(
        SHORTEST_PART
    )


@dataclass(frozen=True)
class _Part:
    """A task's piece: the positions `begin` to `end` of one key/value head of one sequence."""

    head: Value
    number: Value
    begin: Value
    end: Value
    keys: Value
    values: Value
    slots: Value
    lanes: int
    item: int  # bytes

    @classmethod
    def of(
        cls,
        work: Work,
        element: str,
        layer: Value,
        ring: Value,
        size: Value,
        window: Value,
        parts: Value,
    ) -> "_Part":
        place = work.place(work.first)
        head = work.piece // parts
        number = work.piece % parts
        lanes = panel_lanes(work.isa)
        item = 4 if element == "f32" else 2
        slots = place.capacity.at_most(ring)
        oldest, length = _part_starts(work.isa, place, window, parts)
        keys = (place.cache + 16 * layer).load(I64) + head * slots * size * item
        values = (place.cache + 16 * layer + 8).load(I64) + head * slots * round_up(
            size, lanes
        ) * item
        begin = oldest + number * length
        return cls(
            head,
            number,
            begin,
            (begin + length).at_most(place.end),
            keys,
            values,
            slots,
            lanes,
            item,
        )


def remember(
    work: Work,
    k: Matrix,
    v: Matrix,
    element: str,
    layer: Value,
    ring: Value,
    size: Value,
    window: Value,
    parts: Value,
) -> None:
    """A part stores those of its own positions.

    Another may pass over their slots, but gives them no weight.
    """
    part = _Part.of(work, element, layer, ring, size, window, parts)
    lanes = part.lanes
    stored = work.isa.narrow if element == "f16" else lambda value: value
    for token in work.tokens():
        position = work.position(token)
        with when((position >= part.begin) & (position < part.end)):
            slot = position % part.slots
            key = k.row(token).part(part.head * size, size)
            value = v.row(token).part(part.head * size, size)
            column = slot // lanes * lanes * size + slot % lanes
            for dimension in loop(size):
                (part.keys + (column + dimension * lanes) * part.item).store(stored(key[dimension]))
            for n in work.across(size):
                index = n.start // lanes * lanes * part.slots + slot * lanes + n.start % lanes
                (part.values + index * part.item).store(stored(value[n]))


def _score(scores: Matrix, queries: Matrix, part: _Part, oldest: Value, tile: Value) -> None:
    """scores = queries . keys, a panel of positions at a time."""
    size = queries.width
    zero = oldest.like(0)
    for start in loop(scores.width, part.lanes):
        out = scores.address + 4 * start
        panel = part.keys + (oldest + start) % part.slots * size * part.item
        call(
            tile,
            out,
            scores.stride,
            panel,
            queries.address,
            queries.stride,
            queries.rows,
            zero,
            size,
        )


def _adjust(work: Work, scores: Vector, cap: Value, slope: Value, distance: Value) -> None:
    """The soft cap and ALiBi. The first key lies `distance` before the query."""
    with when(cap > 0):
        for n in work.across(scores.length):
            scores[n] = soft_capped(scores[n], cap)
    with when(slope > 0):
        for n in work.across(scores.length):
            scores[n] -= slope * (distance.to(F32) - n.numbers())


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
    scores.part(0, start).clear(isa)
    scores.part(stop, scores.length - stop).clear(isa)
    return largest, total.value.sum() + exp(sink - largest)


def _weigh(
    mixed: Matrix, odds: Matrix, part: _Part, oldest: Value, length: Value, tile: Value
) -> None:
    """mixed = odds .

    values, a panel of dimensions at a time, and in runs that stop where the ring does.
    """
    for start in loop(mixed.width, part.lanes):
        out = mixed.address + 4 * start
        done = Variable(length.like(0))
        with as_long_as(length, lambda: done.value < length):  # noqa: B023
            slot = (oldest + done.value) % part.slots
            run = (length - done.value).at_most(part.slots - slot)
            panel = part.values + (start * part.slots + slot * part.lanes) * part.item
            call(
                tile,
                out,
                mixed.stride,
                panel,
                odds.address,
                odds.stride,
                odds.rows,
                done.value,
                run,
            )
            done.value += run


def attend(
    work: Work, out: Matrix, q: Matrix, element: str, layer: Value, ring: Value, size: Value,
    window: Value, parts: Value, sharing: Value, scale: Float, cap: Float, slopes: Vector,
    sinks: Vector, tile: Value,
) -> None:  # fmt: skip
    """A head's queries are numbered by token, `sharing` to each, and taken a few at a time."""
    part = _Part.of(work, element, layer, ring, size, window, parts)

    def query(number: Value) -> tuple[Value, Value, Vector]:
        """Its token, its head, and its partial result."""
        token = number // sharing
        head = part.head * sharing + number % sharing
        return token, head, out.row(token).part((head * parts + part.number) * (size + 2), size)

    last = (part.begin < part.end).select(work.stop, work.first) * sharing
    for first in loop(last, QUERIES, work.first * sharing):
        count = (last - first).at_most(QUERIES)
        # Together they see `length` positions from `oldest` on. That is never none, so the tile
        # writes `mixed`.
        oldest = _oldest_seen(work.isa, work.position(first // sharing), window)
        oldest = oldest.at_most((part.end - 1) // part.lanes * part.lanes).at_least(part.begin)
        length = (
            (work.position((first + count - 1) // sharing) + 1).at_most(part.end) - oldest
        ).at_least(1)
        scores = Matrix(work.scratch, count, round_up(length, part.lanes))
        mixed = Matrix(scores.end, count, round_up(size, part.lanes))
        queries = Matrix(mixed.end, count, size)
        for row in loop(count):
            token, head, _ = query(first + row)
            for n in work.across(size):
                queries[row, n] = q[token, n + head * size] * scale
        _score(scores, queries, part, oldest, tile)
        for row in loop(count):
            token, head, result = query(first + row)
            distance = work.position(token) - oldest
            stop = (distance + 1).at_least(0).at_most(length)
            start = (distance + 1 - window).at_least(0).at_most(stop)
            _adjust(
                work, scores.row(row).part(start, stop - start), cap, slopes[head], distance - start
            )
            sink = part.number.equals(0).select(sinks[head], float("-inf"))
            result[size], result[size + 1] = _to_odds(
                work, scores.row(row).part(0, length), start, stop, sink
            )
        _weigh(mixed, scores, part, oldest, length, tile)
        for row in loop(count):
            query(first + row)[2].copy_from(work.isa, mixed.row(row))


def merge(
    work: Work, out: Matrix, partials: Matrix, size: Value, window: Value, parts: Value
) -> None:
    for token in work.tokens():
        oldest, length = _part_starts(work.isa, work.place(token), window, parts)
        used = ceil_div(work.place(token).end - oldest, length)
        shares = work.spare(used)
        for head in loop(out.width // size):
            results = Matrix(
                partials.row(token).address + 4 * head * parts * (size + 2), used, size + 2
            )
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
