"""Loops and conditions.

The Python body of each runs once, to emit the body that the machine will run.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .vectors import Value, Variable

Count = TypeVar("Count", int, Value)


def ceil_div(count: Count, size: Count | int) -> Count:
    return (count + size - 1) // size


def round_up(count: Count, size: Count | int) -> Count:
    return ceil_div(count, size) * size


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with condition.builder.if_then(condition.raw):
        yield


@contextmanager
def as_long_as(beside: Value, condition: Callable[[], Value]) -> Iterator[None]:
    builder = beside.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop(stop: Value, step: Value | int = 1, start: Value | int = 0) -> Iterator[Value]:
    index = Variable(stop.like(start))
    with as_long_as(stop, lambda: index.value < stop):
        current = index.value
        yield current
        index.value = current + step


def sweep(count: Value, sizes: Iterable[int]) -> Iterator[tuple[Value, int]]:
    """Loops that cover `count` in steps of the first size, then what is left in steps of the next,
    and so on.
    """
    start = count.like(0)
    for size in sizes:
        stop = start + (count - start) // size * size
        for index in loop(stop, size, start):
            yield index, size
        start = stop
