"""Running a program on several threads, within one compiled call on each.

Each thread starts on its own share of a phase's tasks, which keeps its reads sequential, and then
takes from the others. Threads wait for tasks to finish, never for each other, so one that wakes
late or not at all costs only its share. Helpers stay in compiled code from one token to the next,
so they neither need waking nor take the GIL.
"""

import ctypes
import os
import sys
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from ...quant import Array
from ...workers import Workers
from ..compiler.arrays import record
from ..compiler.control import as_long_as, ceil_div, loop, when
from ..compiler.isa import relax
from ..compiler.routines import Routine, call, call_with, kernel, link, words
from ..compiler.vectors import I64, Value, Variable, table_of
from ..compiler.work import Task
from .program import Phase, Program, Step, aligned_zeros

LINE = 8  # integers in a cache line. Each counter has one to itself
LINE_BYTES = 8 * LINE
SPINS_PER_YIELD = 1024
# Spins; the first is a few milliseconds.
LINGERING = 200_000
FOR_EVER = 1 << 62


class Job(NamedTuple):
    """One run of a program. `counters` is a row of cache lines:

    | phase 0: finished, taken of share 0, taken of share 1, ... | phase 1: finished, ... |
    """

    number: Any
    phases: Any
    steps: Any
    phase_count: Any
    counters: Any
    tokens: Any
    outputs: Any
    places: Any
    scratch: Any
    scratch_bytes: Any  # of each thread


def _fetch_add(address: Value, amount: Value | int) -> Value:
    builder = address.builder
    return Value(
        builder,
        builder.atomic_rmw("add", address.pointer(I64), address.like(amount).raw, "acq_rel"),
    )


def _peek(address: Value) -> Value:
    return Value(address.builder, address.builder.load_atomic(address.pointer(I64), "acquire", 8))


def _poke(address: Value, value: Value) -> None:
    address.builder.store_atomic(value.raw, address.pointer(I64), "release", 8)


def _await(counter: Value, target: Value, yield_core: Value, patience: int) -> None:
    spins = Variable(counter.like(0))
    with as_long_as(counter, lambda: (_peek(counter) < target) & (spins.value < patience)):
        spins.value += 1
        relax(counter)
        with when((spins.value % SPINS_PER_YIELD).equals(0)):
            call(yield_core, counter)


def _run_task(
    job: Job, phase: Phase, thread: Value, piece: Value, first: Value, stop: Value
) -> None:
    scratch = job.scratch + thread * job.scratch_bytes
    for index in loop(phase.stop_step, 1, phase.first_step):
        step = record(Step, job.steps, index)
        with when((step.first_piece <= piece) & (piece < step.stop_piece)):
            task = Task(
                piece - step.first_piece, first, stop, job.tokens - job.outputs, job.places, scratch
            )
            call_with(step.routine, step.arguments, table_of(task))


def _run_phase(job: Job, index: Value, thread: Value, threads: Value, yield_core: Value) -> None:
    phase = record(Phase, job.phases, index)
    tokens = (phase.outputs_only > 0).select(job.outputs, job.tokens)
    slices = ceil_div(tokens, phase.tokens_per_task)
    tasks = phase.pieces * slices
    done = Variable(index.like(0))
    finished = job.counters + index * (threads + 1) * LINE_BYTES
    # A lone task is the caller's, so its data stay on one core.
    lone_shares = thread.equals(0).select(thread.like(1), 0)
    shares = (tasks > 1).select(threads, lone_shares)
    for turn in loop(shares):
        owner = (thread + turn) % threads
        first = ceil_div(tasks * owner, threads)
        stop = ceil_div(tasks * (owner + 1), threads)
        taken = finished + (owner + 1) * LINE_BYTES
        with as_long_as(taken, lambda: first + _peek(taken) < stop):  # noqa: B023
            task = first + _fetch_add(taken, 1)
            with when(task < stop):
                token = task % slices * phase.tokens_per_task
                _run_task(
                    job,
                    phase,
                    thread,
                    task // slices,
                    token,
                    tokens.at_most(token + phase.tokens_per_task),
                )
                done.value += 1
    with when(done.value > 0):
        _fetch_add(finished, done.value)
    _await(finished, tasks, yield_core, FOR_EVER)


def take_part(
    board: Value, own_job: Value, thread: Value, threads: Value, yield_core: Value
) -> None:
    """The caller posts its job and runs it.

    A helper runs each newest job, until none comes for a while.

    `board` is

        | the newest job's number, its address | for each helper, the last job that it has left |
    """
    is_caller = thread.equals(0)
    left = board + thread * LINE_BYTES
    last = Variable(_peek(left))
    with when(is_caller):
        _poke(board + 8, own_job)
        _poke(board, record(Job, own_job).number)

    def has_job() -> Value:
        with when(~is_caller):
            _await(board, last.value + 1, yield_core, LINGERING)
        return _peek(board) > last.value

    with as_long_as(board, has_job):
        job = record(Job, _peek(board + 8))
        for index in loop(job.phase_count):
            _run_phase(job, index, thread, threads, yield_core)
        last.value = job.number
        with when(~is_caller):
            _poke(left, job.number)


def _yield_core() -> ctypes.c_void_p:
    if sys.platform == "win32":
        function = ctypes.CDLL("kernel32").SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p)


class ThreadPool:
    """The calling thread and its helpers."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._process = 0
        self._routine = kernel(take_part)
        self._yield_core = _yield_core()
        self._scratch = aligned_zeros((threads, 0), np.uint8)

    def _start(self) -> None:
        self._process = os.getpid()
        self._helpers = Workers(self._threads - 1)
        self._board = aligned_zeros((self._threads, LINE), np.int64)
        self._shifts: dict[int, Future[None]] = {}  # of each helper, from waking to sleeping
        # That a helper may still look at, with their memory.
        self._jobs: deque[tuple[int, object]] = deque()

    def _arguments(self, job: int, thread: int) -> Array:
        return words(
            self._board.ctypes.data, job, thread, self._threads, ctypes.addressof(self._yield_core)
        )

    def _wake_helpers(self) -> None:
        """One that is just falling asleep misses this job, and is woken for the next."""
        last = int(self._board[0, 0])
        for thread in range(1, self._threads):
            if thread not in self._shifts or self._shifts[thread].done():
                self._board[thread, 0] = last
                alive = self._board, self._jobs, self._yield_core
                self._shifts[thread] = self._helpers.submit(
                    _help, self._routine, self._arguments(0, thread), alive
                )
        oldest_left = self._board[:, 0].min()
        while self._jobs and self._jobs[0][0] <= oldest_left:
            self._jobs.popleft()

    def run(self, program: Program, places: Array, outputs: int, scratch_bytes: int) -> None:
        """`places` has a `Place` for each token."""
        if self._process != os.getpid():  # threads do not follow a fork
            self._start()
        if self._scratch.shape[1] < scratch_bytes:
            self._scratch = aligned_zeros(
                (self._threads, scratch_bytes + -scratch_bytes % 64), np.uint8
            )
        link([self._routine, *program.routines])
        self._wake_helpers()
        number = int(self._board[0, 0]) + 1
        phases = len(program.phases)
        counters = np.zeros(phases * (self._threads + 1) * LINE, np.int64)
        phase_table, step_table = program.addresses
        fields = Job(
            number, phase_table, step_table, phase_count=phases, counters=counters.ctypes.data,
            tokens=len(places), outputs=outputs, places=places.ctypes.data,
            scratch=self._scratch.ctypes.data, scratch_bytes=self._scratch.shape[1],
        )  # fmt: skip
        job = np.array(fields, np.int64)
        self._jobs.append((number, (job, program, counters)))
        self._routine(self._arguments(job.ctypes.data, 0))


def _help(routine: Routine, arguments: Array, _alive: object) -> None:
    routine(arguments)
