"""What the machine allows, and what a process uses of it. Linux only, since it reads /proc."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from ggmlkit.jit.compiler.control import loop
from ggmlkit.jit.compiler.isa import InstructionSet
from ggmlkit.jit.compiler.routines import kernel, words
from ggmlkit.jit.compiler.vectors import I32, Value, Variable, zeros
from ggmlkit.jit.kernels.unpacking import PREFETCH_DISTANCE


def read_through(isa: InstructionSet, start: Value, size: Value) -> None:
    total = Variable(zeros(start, I32, 16))
    for offset in loop(size, 64):
        (start + offset + PREFETCH_DISTANCE).prefetch()
        total.value = total.value + (start + offset).load(I32, 16)
    start.store(total.value)


def reader(threads: int) -> Callable[[], float]:
    """A function that does nothing but read two gigabytes, and returns the bytes per second."""
    memory, routine = (
        np.ones((threads, (1 << 31) // threads // 64 * 64), np.uint8),
        kernel(read_through),
    )
    pool = ThreadPoolExecutor(threads)

    def rate() -> float:
        time.sleep(0.03)
        start = time.perf_counter()
        list(pool.map(lambda share: routine(words(share.ctypes.data, len(share))), memory))
        return memory.nbytes / (time.perf_counter() - start)

    return rate


def processor() -> tuple[str, set[str]]:
    """Its name and its features."""
    text = Path("/proc/cpuinfo").read_text()
    name, flags = (
        re.search(rf"^(?:{key})\s*: (.*)", text, re.M) for key in ("model name", "flags|Features")
    )
    return name[1] if name else "unknown", set(flags[1].split()) if flags else set()


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds(
    *commands: list[str], runs: int = 3, before: Path | None = None, **options: object
) -> list[float]:
    """The best time of each whole process, taking turns. `before` is removed before each run."""
    times: list[list[float]] = [[] for _ in commands]
    for command, samples in [*zip(commands, times)] * runs:
        if before:
            before.unlink(missing_ok=True)
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, **options)
        samples.append(time.perf_counter() - start)
    return [min(samples) for samples in times]


def anonymous_bytes(command: list[str]) -> int:
    """The most memory that a process held which no file backs."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                found = re.search(
                    r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
                )
                peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return peak
