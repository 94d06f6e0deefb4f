"""Running a list of steps on several threads, within one compiled call on each.

A step is cut into tasks. Each thread starts on its own share, which keeps its reads sequential, and then
takes from the others. Threads wait for tasks to finish, never for each other, so one that wakes late or not
at all costs only its share. Numba's own threading layers are not used: they cost 5 us for each parallel
region, and do not all survive `fork` or concurrent callers.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np

from ..quant import Array
from .compiler import IntegerMatrix, Work, call, call_step, inline, primitive, step, words
from .isa import relax
from .vectors import I64, Value

EVERY_TOKEN = 1 << 30
LINE = 8  # integers in a cache line. Each counter has one to itself
SPINS_BEFORE_YIELDING = 2000


@primitive(numba.int64)
def _fetch_add(address: Value, amount: Value) -> Value:
    return Value(address.builder, address.builder.atomic_rmw("add", address.pointer(I64), amount.raw, "acq_rel"))


@primitive(numba.int64)
def _peek(address: Value) -> Value:
    return Value(address.builder, address.builder.load_atomic(address.pointer(I64), "acquire", 8))


_relax = primitive()(relax)


@inline
def _await(counter: int, target: int, yield_core: int) -> None:
    spins = 0
    while _peek(counter) < target:
        spins += 1
        if spins < SPINS_BEFORE_YIELDING:
            _relax(spins)
        else:
            call(yield_core, 0)


def run_steps(
    batch: Work, steps: IntegerMatrix, works: IntegerMatrix, counters: int, thread: int, yield_core: int
) -> None:
    threads, work = len(works), works[thread]
    for index in range(len(steps)):
        routine, arguments, pieces, per_task, outputs_only = steps[index]
        tokens = batch.outputs if outputs_only else batch.tokens
        slices = (tokens + per_task - 1) // per_task
        tasks, done = pieces * slices, 0
        finished = counters + index * (threads + 1) * LINE * 8
        for turn in range(threads):
            owner = (thread + turn) % threads
            first, stop = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            taken = finished + (owner + 1) * LINE * 8
            if turn and tasks == 1 and thread:  # the data of a lone task is best left on the first core
                continue
            while _peek(taken) < stop - first:
                task = first + _fetch_add(taken, 1)
                if task >= stop:
                    break
                work[0], work[1] = task // slices, task % slices * per_task
                work[2] = min(tokens, work[1] + per_task)
                call_step(routine, arguments, work.ctypes.data)
                done += 1
        if done:
            _fetch_add(finished, done)
        _await(finished, tasks, yield_core)


def _yield_core() -> int:
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Zeros that start on a cache line, and take no memory until they are written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    aligned: Array = memory[start : start + size].view(dtype).reshape(shape)
    return aligned


class Program:
    def __init__(self) -> None:
        self._rows: list[tuple[int, ...]] = []
        self._alive: list[object] = []  # whatever the steps know only by address
        self._table: Array | None = None

    def add(
        self,
        function: Callable[..., None],
        *arguments: Array | float,
        pieces: int = 1,
        tokens_per_task: int = EVERY_TOKEN,
        outputs_only: bool = False,
    ) -> None:
        table = words(*arguments)
        self._alive += [table, arguments]
        self._rows.append((step(function).address, table.ctypes.data, pieces, tokens_per_task, outputs_only))

    def keep(self, *things: object) -> None:
        self._alive += things

    @property
    def table(self) -> Array:
        if self._table is None:
            self._table = np.array(self._rows, np.int64).reshape(-1, 5)
        return self._table


class Crew:
    """The calling thread and its helpers."""

    def __init__(self, threads: int) -> None:
        self._threads, self._process = threads, 0
        self._routine, self._yield_core = step(run_steps), _yield_core()
        self._scratch = aligned_zeros((threads, 0), np.uint8)

    def run(self, program: Program, batch: Work, scratch_bytes: int) -> None:
        if self._process != os.getpid():  # threads do not follow a fork
            self._process, self._helpers = os.getpid(), ThreadPoolExecutor(self._threads, "ggmlkit")
        if self._scratch.shape[1] < scratch_bytes:
            self._scratch = aligned_zeros((self._threads, scratch_bytes + -scratch_bytes % 64), np.uint8)
        scratch, stride = self._scratch.ctypes.data, self._scratch.shape[1]
        padding = (0,) * (3 * LINE - len(batch))
        works = np.array(
            [batch._replace(scratch=scratch + n * stride) + padding for n in range(self._threads)], np.int64
        )
        counters = np.zeros(len(program.table) * (self._threads + 1) * LINE, np.int64)
        arguments, work = words(program.table, works, counters.ctypes.data), works.ctypes.data

        def take_part(thread: int, _alive: object = (program, works, counters)) -> None:
            self._routine(np.array([*arguments, thread, self._yield_core]), work)

        try:
            for thread in range(1, self._threads):
                self._helpers.submit(take_part, thread)
        finally:  # even on Ctrl-C, no helper may be left at work on the buffers
            take_part(0)
