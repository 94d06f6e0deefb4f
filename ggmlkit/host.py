"""What this process may use of the machine, and how long work reports its progress."""

import importlib.util
import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .errors import UsageError

Progress = Callable[[int, int], object]  # told how much is done, of how much
CGROUP = Path("/sys/fs/cgroup")
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2, then v1
MEMORY_LIMIT_FILES = ("memory.max", "memory/memory.limit_in_bytes")
MAX_THREADS = 1024
OPENINGS_OF_A_FILE = 3  # as a source, a reference and a result
SPARE_FILES = 128
WORTH_COMPILING = 1 << 24  # weights in all; NumPy has finished fewer before a kernel is compiled


def thread_count(requested: int | None = None) -> int:
    """The requested count, or else the cores that affinity and a container's quota allow."""
    if requested is None:
        if hasattr(os, "sched_getaffinity"):
            cores = len(os.sched_getaffinity(0))
        else:
            cores = os.cpu_count() or 1
        return min(cores, _cpu_quota() or cores)
    if not 1 <= requested <= MAX_THREADS:
        raise UsageError(f"the thread count cannot be {requested}. Give 1 to {MAX_THREADS}.")
    return requested


def _cpu_quota() -> int | None:
    for names in QUOTA_FILES:
        with suppress(OSError, ValueError):  # "max" stands for no quota, as does -1
            quota, period = map(
                int, " ".join((CGROUP / name).read_text() for name in names).split()
            )
            if quota > 0:
                return math.ceil(quota / period)
    return None


def can_compile() -> bool:
    """Whether kernels can be compiled, found without paying for the import."""
    return (
        os.environ.get("GGMLKIT_DISABLE_JIT", "0") == "0"
        and importlib.util.find_spec("llvmlite") is not None
    )


def is_worth_compiling(weights: int) -> bool:
    return weights >= WORTH_COMPILING and can_compile()


def available_memory() -> int:
    """The bytes that this process could still take. A container's limit counts."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for name in MEMORY_LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int((CGROUP / name).read_text()))
    return min(limits)


def allow_open_files(count: int) -> None:
    """Each mapped file stays open, and macOS starts a process with room for only 256."""
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPENINGS_OF_A_FILE * count + SPARE_FILES
        if hard != resource.RLIM_INFINITY:
            wanted = min(wanted, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
