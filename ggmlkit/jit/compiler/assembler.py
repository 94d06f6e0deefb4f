"""LLVM's text to machine code.

llvmlite takes one job at a time, so other processes run this file by its path.
"""

import ctypes
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
from llvmlite import binding

WORTH_A_PROCESS = 100_000  # characters, which take about as long to compile as Python does to start


AT_HWCAP = 16
AT_HWCAP2 = 26
_ARM_BITS = {"+dotprod": (AT_HWCAP, 20), "+i8mm": (AT_HWCAP2, 13)}


class Processor(NamedTuple):
    triple: str
    name: str
    features: str


def _arm_linux_features() -> list[str]:
    """LLVM does not list these there, so the kernel's auxiliary vector is asked."""
    if not (sys.platform == "linux" and binding.get_process_triple().startswith("aarch64")):
        return []
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    getauxval.argtypes = [ctypes.c_ulong]
    return [name for name, (entry, bit) in _ARM_BITS.items() if getauxval(entry) >> bit & 1]


@cache
def processor() -> Processor:
    """This one, unless the environment names a lesser one."""
    name = os.environ.get("GGMLKIT_CPU_NAME")
    features = os.environ.get("GGMLKIT_CPU_FEATURES")
    if features is None and name != "generic":
        with suppress(RuntimeError):  # not every system tells
            features = binding.get_host_cpu_features().flatten()
        features = ",".join(filter(None, [features, *_arm_linux_features()]))
    return Processor(
        binding.get_process_triple(), name or binding.get_host_cpu_name(), features or ""
    )


def target_machine(target: Processor) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    relocation = "static" if target.triple.startswith("x86") else "default"
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, reloc=relocation, codemodel="jitdefault", jit=True
    )


def optimised(source: str, machine: Any) -> Any:
    """Kernels are vectorised and unrolled as they are written."""
    module = binding.parse_assembly(source)
    options = binding.create_pipeline_tuning_options(speed_level=2)
    module.data_layout = str(machine.target_data)
    module.verify()
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _objects(sources: Sequence[str]) -> list[bytes]:
    machine = target_machine(processor())
    return [machine.emit_object(optimised(source, machine)) for source in sources]


def _shares(sources: Sequence[str], cores: int) -> list[list[str]]:
    """Of about equal lengths. The first is this process's own."""
    count = min(cores, len(sources), 1 + sum(map(len, sources)) // WORTH_A_PROCESS)
    shares: list[list[str]] = [[] for _ in range(count)]
    for source in sorted(sources, key=len, reverse=True):
        min(shares, key=lambda share: sum(map(len, share))).append(source)
    return shares


def _start(share: list[str], running: ExitStack) -> subprocess.Popen[bytes] | None:
    import tempfile

    environment = os.environ | {"PYTHONPATH": str(Path(llvmlite.__file__).parents[1])}
    with suppress(OSError), tempfile.TemporaryFile() as given:
        pickle.dump(share, given)
        given.seek(0)
        command = [sys.executable, "-S", "-P", __file__]
        output = subprocess.PIPE
        helper = subprocess.Popen(
            command, stdin=given, stdout=output, stderr=subprocess.DEVNULL, env=environment
        )
        running.enter_context(helper)
        running.callback(helper.kill)
        return helper
    return None


def assemble(sources: Sequence[str], cores: int) -> list[bytes]:
    """An object file for each. What a helper fails to deliver is compiled here."""
    own, *others = _shares(sources, cores)
    with ExitStack() as running:
        helpers = [_start(share, running) for share in others]
        objects = dict(zip(own, _objects(own)))
        for share, helper in zip(others, helpers):
            output = helper.communicate()[0] if helper else b""
            objects |= zip(
                share,
                pickle.loads(output) if helper and helper.returncode == 0 else _objects(share),
            )
    return [objects[source] for source in sources]


if __name__ == "__main__":
    pickle.dump(_objects(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
