"""What the machine allows, and what a process uses of it. Linux only, since it reads /proc."""

import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numba
import numpy as np

STREAMS = (1, 2, 4, 8)


@numba.njit(nogil=True)
def _read(words: np.ndarray) -> int:
    """Sum [streams, lines, words], moving along all the streams together."""
    total = 0
    for line in range(words.shape[1]):
        for stream in range(words.shape[0]):
            for word in range(64):
                total += words[stream, line, word]
    return total


def read_rate(threads: int) -> float:
    """Bytes per second, the best over some numbers of sequential streams per thread."""
    memory, best = np.ones((threads, (1 << 27) // threads // 512 * 512), np.int64), 0.0
    with ThreadPoolExecutor(threads) as pool:
        for streams in STREAMS * 5:
            start = time.perf_counter()
            list(pool.map(_read, memory.reshape(threads, streams, -1, 64)))
            best = max(best, memory.nbytes / (time.perf_counter() - start))
    return best


def processor() -> tuple[str, set[str]]:
    """Its name and its features."""
    text = Path("/proc/cpuinfo").read_text()
    name, flags = (re.search(rf"^(?:{key})\s*: (.*)", text, re.M) for key in ("model name", "flags|Features"))
    return name[1] if name else "unknown", set(flags[1].split()) if flags else set()


def seconds(command: list[str], runs: int = 3, before: Path | None = None, **options: object) -> float:
    """The best time of a whole process. `before` is removed before each run."""
    times = []
    for _ in range(runs):
        if before:
            before.unlink(missing_ok=True)
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, **options)
        times.append(time.perf_counter() - start)
    return min(times)


def anonymous_bytes(command: list[str]) -> int:
    """The most memory that a process held which no file backs."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                peak = max(peak, 1024 * int(found[1]) if found else 0)
            time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return peak
