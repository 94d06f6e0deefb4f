"""Running a list of steps on several threads, within one compiled call on each.

Steps are grouped into phases, and threads meet only at the end of a phase. A phase is cut into tasks. Each
thread starts on its own share, which keeps its reads sequential, and then takes from the others. Threads wait
for tasks to finish, never for each other, so one that wakes late or not at all costs only its share. Numba's
own threading layers are not used: they cost 5 us for each parallel region, and do not all survive `fork` or
concurrent callers.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import numba
import numpy as np

from ..quant import Array
from ..workers import Workers
from .compiler import IntegerMatrix, Integers, Work, call, call_step, inline, primitive, step, words
from .isa import relax
from .vectors import I64, Value

EVERY_TOKEN = 1 << 30
LINE = 8  # integers in a cache line. Each counter has one to itself
LINE_BYTES = 8 * LINE
SPINS_PER_YIELD = 1024
LINGERING, FOR_EVER = 100_000, 1 << 62  # spins; the first is a few milliseconds


@primitive(numba.int64)
def _fetch_add(address: Value, amount: Value) -> Value:
    return Value(address.builder, address.builder.atomic_rmw("add", address.pointer(I64), amount.raw, "acq_rel"))


@primitive(numba.int64)
def _peek(address: Value) -> Value:
    return Value(address.builder, address.builder.load_atomic(address.pointer(I64), "acquire", 8))


_relax = primitive()(relax)


@inline
def _await(counter: int, target: int, yield_core: int, patience: int) -> None:
    spins = 0
    while _peek(counter) < target and spins < patience:
        spins += 1
        if spins % SPINS_PER_YIELD:
            _relax(spins)
        else:
            call(yield_core, 0)


@inline
def _run_task(steps: IntegerMatrix, work: Integers, piece: int, first: int, stop: int) -> None:
    work[1], work[2] = first, stop
    for index in range(len(steps)):
        routine, arguments, first_piece, stop_piece = steps[index]
        if first_piece <= piece < stop_piece:
            work[0] = piece - first_piece
            call_step(routine, arguments, work.ctypes.data)


@inline
def _take_tasks(
    steps: IntegerMatrix, work: Integers, taken: int, first: int, stop: int, tokens: int, per_task: int
) -> int:
    """Do what is left of one thread's share, the tasks from `first` to `stop`. Returns how many that was."""
    slices, done = (tokens + per_task - 1) // per_task, 0
    while _peek(taken) < stop - first:
        task = first + _fetch_add(taken, 1)
        if task >= stop:
            break
        piece, token = task // slices, task % slices * per_task
        _run_task(steps, work, piece, token, min(tokens, token + per_task))
        done += 1
    return done


def run_phases(
    batch: Work, phases: IntegerMatrix, steps: IntegerMatrix, works: IntegerMatrix, counters: int,
    runs_begun: int, run: int, yield_core: int, thread: int,
) -> None:  # fmt: skip
    """`counters` is a row of cache lines:

    | begun | phase 0: finished, taken of share 0, taken of share 1, ... | phase 1: finished, ... |
    """
    threads, work = len(works), works[thread]
    if thread == 0:
        _fetch_add(runs_begun, 1)
        _fetch_add(counters, 1)
    _await(counters, 1, yield_core, 100 * LINGERING)
    if not _peek(counters):  # Ctrl-C kept the caller from coming, and the buffers may be in other use by now
        return
    for index in range(len(phases)):
        first_step, stop_step, pieces, per_task, outputs_only = phases[index]
        tokens = batch.outputs if outputs_only else batch.tokens
        tasks = pieces * ((tokens + per_task - 1) // per_task)
        finished = counters + (1 + index * (threads + 1)) * LINE_BYTES
        shares = threads if tasks > 1 else int(thread == 0)  # a lone task's data stays on the first core
        done = 0
        for turn in range(shares):
            owner = (thread + turn) % threads
            first, stop = -(-tasks * owner // threads), -(-tasks * (owner + 1) // threads)
            taken = finished + (owner + 1) * LINE_BYTES
            done += _take_tasks(steps[first_step:stop_step], work, taken, first, stop, tokens, per_task)
        if done:
            _fetch_add(finished, done)
        _await(finished, tasks, yield_core, FOR_EVER)
    if thread:  # stay until the caller is back in here, so as neither to take its GIL nor to need waking
        _await(runs_begun, run + 1, yield_core, LINGERING)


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


@dataclass
class _Phase:
    first_step: int
    stop_step: int
    pieces: int
    tokens_per_task: int
    outputs_only: bool


class Program:
    def __init__(self) -> None:
        self._phases: list[_Phase] = []
        self._steps: list[tuple[int, ...]] = []
        self._alive: list[object] = []  # whatever the steps know only by address
        self._chain_is_open = False

    def add(
        self,
        function: Callable[..., None],
        *arguments: Array | float,
        outputs_only: bool,
        pieces: int | None = None,
        tokens_per_task: int = EVERY_TOKEN,
        beside: bool = False,
        after: bool = False,
    ) -> None:
        """A step without `pieces` treats each token by itself, so it follows others of its kind in one task.

        A step that is `beside` the last one needs nothing of it, so its pieces join the same phase. One that
        comes `after` the last needs only what that did in the same task, so it follows it there.
        """
        chained = pieces is None and self._chain_is_open and self._phases[-1].outputs_only == outputs_only
        if not (chained or beside or after):
            self._phases.append(_Phase(len(self._steps), 0, 0, 0, outputs_only))
        phase, table = self._phases[-1], words(*arguments)
        first_piece = phase.pieces if beside else 0
        phase.pieces = first_piece + (pieces or 1)
        phase.tokens_per_task = max(phase.tokens_per_task, tokens_per_task)
        self._steps.append((step(function).address, table.ctypes.data, first_piece, phase.pieces))
        phase.stop_step, self._chain_is_open = len(self._steps), pieces is None
        self.keep(table, arguments)

    def keep(self, *things: object) -> None:
        self._alive += things

    @property
    def phase_count(self) -> int:
        return len(self._phases)

    @cached_property
    def tables(self) -> list[int]:
        """The first arguments of `run_phases`."""
        tables = np.array([astuple(phase) for phase in self._phases], np.int64), np.array(self._steps, np.int64)
        self.keep(tables)
        return list(map(int, words(*tables)))


class ThreadPool:
    """The calling thread and its helpers."""

    def __init__(self, threads: int) -> None:
        self._threads, self._process = threads, 0
        self._routine, self._yield_core = step(run_phases), _yield_core()
        self._scratch, self._runs_begun = aligned_zeros((threads, 0), np.uint8), aligned_zeros((LINE,), np.int64)

    def run(self, program: Program, batch: Work, scratch_bytes: int) -> None:
        if self._process != os.getpid():  # threads do not follow a fork
            self._process, self._helpers = os.getpid(), Workers(self._threads - 1)
        if self._scratch.shape[1] < scratch_bytes:
            self._scratch = aligned_zeros((self._threads, scratch_bytes + -scratch_bytes % 64), np.uint8)
            self._scratch_addresses = np.array([row.ctypes.data for row in self._scratch])
        works = np.empty((self._threads, 3 * LINE), np.int64)
        works[:, : len(batch)] = batch
        works[:, Work._fields.index("scratch")] = self._scratch_addresses
        counters = np.zeros((1 + program.phase_count * (self._threads + 1)) * LINE, np.int64)
        work = works.ctypes.data
        signals = (self._runs_begun.ctypes.data, self._runs_begun[0] + 1, self._yield_core)
        arguments = [*program.tables, work, *works.shape, counters.ctypes.data, *signals]

        def take_part(thread: int, _alive: object = (program, works, counters)) -> None:
            self._routine(np.array([*arguments, thread]), work)

        for thread in range(1, self._threads):
            self._helpers.submit(take_part, thread)
        take_part(0)
