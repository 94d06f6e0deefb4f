"""A list of steps, grouped into phases.

Threads meet only at the end of a phase, which is cut into tasks.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...quant import Array
from ..compiler.routines import Emitter, Routine, bound, words

EVERY_TOKEN = 1 << 30


class Phase(NamedTuple):
    """A task is one of its pieces for some tokens, and does each step that has that piece."""

    first_step: Any
    stop_step: Any
    pieces: Any
    tokens_per_task: Any
    outputs_only: Any


class Step(NamedTuple):
    routine: Any
    arguments: Any
    first_piece: Any
    stop_piece: Any


def _aligned(allocate: Callable[..., Array], shape: tuple[int, ...], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = allocate(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    aligned: Array = memory[start : start + size].view(dtype).reshape(shape)
    return aligned


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Zeros that start on a cache line, and take no memory until they are written."""
    return _aligned(np.zeros, shape, dtype)


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    return _aligned(np.empty, shape, dtype)


class Program:
    def __init__(self) -> None:
        self.phases: list[Phase] = []
        self.routines: set[Routine] = set()
        self._steps: list[Step] = []
        self._alive: list[object] = []  # whatever the steps know only by address
        self._chain_is_open = False

    def add(
        self,
        emit: Emitter,
        *arguments: Any,
        outputs_only: bool,
        pieces: int | None = None,
        tokens_per_task: int = EVERY_TOKEN,
        beside: bool = False,
        after: bool = False,
    ) -> None:
        """A step without `pieces` treats each token by itself, so it follows others of its kind in
        one task.

        A step that is `beside` the last one needs nothing of it, so its pieces join the same phase.
        One that comes `after` the last needs only what that did in the same task, so it follows it
        there.
        """
        chained = (
            pieces is None and self._chain_is_open and self.phases[-1].outputs_only == outputs_only
        )
        if chained or beside or after:
            phase = self.phases.pop()
        else:
            phase = Phase(len(self._steps), 0, 0, 0, outputs_only)
        routine, table = bound(emit, arguments)
        first_piece = phase.pieces if beside else 0
        stop_piece = first_piece + (pieces or 1)
        self._steps.append(Step(words(routine)[0], table.ctypes.data, first_piece, stop_piece))
        tokens_per_task = max(phase.tokens_per_task, tokens_per_task)
        self.phases.append(
            Phase(phase.first_step, len(self._steps), stop_piece, tokens_per_task, outputs_only)
        )
        self.routines |= {
            routine,
            *(argument for argument in arguments if isinstance(argument, Routine)),
        }
        self._chain_is_open = pieces is None
        self.keep(table, arguments)

    def keep(self, *things: object) -> None:
        self._alive += things

    @cached_property
    def addresses(self) -> tuple[int, int]:
        """Of the tables of phases and of steps."""
        phases = np.array(self.phases, np.int64)
        steps = np.array(self._steps, np.int64)
        self.keep(phases, steps)
        return phases.ctypes.data, steps.ctypes.data
