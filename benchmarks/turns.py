"""Engines that each have a process of their own, and take turns at one piece of work."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np


def serve(work: Callable[[], object]) -> None:
    """It answers each line of input with the seconds that the work took."""
    for _ in sys.stdin:
        start = time.perf_counter()
        work()
        print(time.perf_counter() - start, flush=True)


def _seconds(engine: subprocess.Popen) -> float:
    time.sleep(0.1)  # until the last engine's threads have stopped spinning
    print(file=engine.stdin, flush=True)
    return float(engine.stdout.readline())


def seconds(script: str, arguments: Sequence[Sequence[object]], rounds: int) -> np.ndarray:
    """[engine, round], after a round that warms them up."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    commands = [[sys.executable, script, *map(str, words)] for words in arguments]
    with ExitStack() as running:
        engines = [
            running.enter_context(subprocess.Popen(command, text=True, **pipes))
            for command in commands
        ]
        _, *times = ([*map(_seconds, engines)] for _ in range(1 + rounds))
    return np.array(times).T
