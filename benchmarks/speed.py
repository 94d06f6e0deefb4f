"""The tables of tokens per second. Each engine has a process of its own, and they take turns."""

import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import median

import machine
import numpy as np
from setting import Bench, Row, engine, result

import ggmlkit
from ggmlkit.jit.compiler.isa import host
from ggmlkit.translation import family_of

PROMPT, DECODE, LONG_CONTEXT = 256, 32, 8000
HEADER = "Tokens per second", "ggmlkit", "llama.cpp", "Ratio", "Share of the read rate"
PROCESSORS = {
    "avx512": ("skylake-avx512", ",+avx512f,+avx512bw,+avx512vl"),
    "avx-vnni": ("alderlake", ",+avxvnni"),
    "avx2": ("haswell", ""),
}
_reader = cache(machine.reader)


def as_on(name: str) -> dict[str, str]:
    """The environment in which ggmlkit keeps to an instruction set."""
    if name == "amx":
        return {"GGMLKIT_AMX": "1"}
    if name == host().name:
        return {}
    processor, more = PROCESSORS[name]
    return {"GGMLKIT_CPU_NAME": processor, "GGMLKIT_CPU_FEATURES": f"+avx2,+fma,+f16c{more}"}


class Engine(subprocess.Popen):
    def __init__(
        self, kind: str, path: Path, threads: int, depth: int = 0, **environment: str
    ) -> None:
        command, pipe = engine("serve", kind, path, threads, depth, PROMPT), subprocess.PIPE
        super().__init__(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | environment,
        )
        self.stdout.readline()  # it is warm, and has filled its cache

    def rate(self, tokens_each: int, feeds: int) -> float:
        time.sleep(0.03)  # until the last engine's threads have stopped spinning
        print(json.dumps([tokens_each, feeds]), file=self.stdin, flush=True)
        return float(self.stdout.readline())


def rounds(bench: Bench, engines: Sequence[Engine], tokens_each: int, feeds: int) -> np.ndarray:
    """[engine, round], and the read rate after the last engine."""
    read = _reader(bench.threads)
    return np.array(
        [
            [*(each.rate(tokens_each, feeds) for each in engines), read()]
            for _ in range(bench.rounds)
        ]
    ).T


def bytes_per_token(path: Path) -> int:
    """All the weights, but for embeddings of which only one row is read, and experts that are not
    chosen.
    """
    checkpoint = ggmlkit.load(path, canonical=True)
    table = family_of(checkpoint).of(checkpoint).table
    sizes = {name: round(t.nbytes * table[name].share) for name, t in checkpoint.tensors.items()}
    sizes.pop("position_embd.weight", None)
    return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)


def _race(bench: Bench, shape: str, outtype: str, depth: int = 0) -> Iterator[Row]:
    """llama.cpp gets the better of flash attention on and off."""
    path = bench.model(shape, outtype)
    with ExitStack() as running:
        kinds = ("ours", "peer", "peer-flash")
        engines = [
            running.enter_context(Engine(kind, path, bench.threads, depth)) for kind in kinds
        ]
        for work, sizes in (("decode", (1, DECODE)), ("prompt", (PROMPT, 1))):
            ours, *peers, read = rounds(bench, engines, *sizes)
            theirs, name = (
                max(peers, key=median),
                f"{shape} {outtype} {work}" + f" after {depth:,} tokens" * bool(depth),
            )
            share = (
                f"{median(ours * bytes_per_token(path) / read):.0%} of {median(read) / 1e9:.0f} "
                "GB/s"
            )
            figures = f"{median(ours):.1f}", f"{median(theirs):.1f}", f"{median(ours / theirs):.2f}"
            yield name, *figures, share if work == "decode" and not depth else ""


def _races(
    bench: Bench, shapes: Sequence[str], outtypes: Sequence[str], **options: object
) -> Iterator[Row]:
    yield HEADER
    for shape in shapes:
        for outtype in outtypes:
            yield from _race(bench, shape, outtype, **options)


def long_context(bench: Bench) -> Iterator[Row]:
    return _races(bench, ["1.1b"], ["q4_0"], depth=LONG_CONTEXT)


def families(bench: Bench) -> Iterator[Row]:
    return _races(bench, ["smollm2", "gpt2", "qwen3-0.6b", "gemma3-1b"], ["q4_0", "q8_0", "q4_k_m"])


def hybrids(bench: Bench) -> Iterator[Row]:
    shapes = ["latent-moe", "granite4-h-1b", "lfm2-1.2b", "qwen4-moe"]
    return _races(bench, shapes, ["q4_0", "q4_k_m"])


def mixtures(bench: Bench) -> Iterator[Row]:
    return _races(bench, ["moe-3b", "qwen3.5-0.8b"], ["q4_0", "q4_k_m"])


def layouts(bench: Bench) -> Iterator[Row]:
    yield "1.1b in place", "Decode, tokens/s", "GB/s", "Against GGUF q4_0"
    files = [("q4_0", "gguf"), ("q4_0", "ggml"), ("q4_1", "ggml"), ("q8_0", "llama2c-v2")]
    paths = [bench.model("1.1b", *file) for file in files]
    with ExitStack() as running:
        engines = [running.enter_context(Engine("ours", path, bench.threads)) for path in paths]
        speeds = rounds(bench, engines, 1, DECODE)
    rates = [speed * bytes_per_token(path) for speed, path in zip(speeds, paths)]
    for (outtype, to), speed, rate in zip(files, speeds, rates):
        yield (
            f"{to} {outtype}",
            f"{median(speed):.1f}",
            f"{median(rate) / 1e9:.1f}",
            f"{median(rate / rates[0]):.0%}",
        )


def together(bench: Bench) -> Iterator[Row]:
    counts = "1", "4", "8", "16"
    yield "1.1b q4_0 `generate_many`, tokens/s (times one)", *(f"{n} at once" for n in counts)
    command = engine("together", bench.model("1.1b", "q4_0"), bench.threads, bench.rounds, *counts)
    for name in dict.fromkeys([host().name, *["avx2"] * ("avx2" in host().features)]):
        rates = result(command, env=os.environ | as_on(name))
        times = {count: median(np.divide(rates[count], rates["1"])) for count in counts}
        yield name, *(f"{median(rates[count]):.0f} ({times[count]:.2f})" for count in counts)


def crowding(bench: Bench) -> Iterator[Row]:
    yield "1.1b q4_0 decode, tokens per second", "ggmlkit", "llama.cpp"
    path = bench.model("1.1b", "q4_0")
    for name, threads, busy in (
        ("alone", 1, False),
        ("four threads for each core", 4, False),
        ("beside a busy process", 1, True),
    ):
        with ExitStack() as running:
            engines = [
                running.enter_context(Engine(kind, path, threads * bench.threads))
                for kind in ("ours", "peer-flash")
            ]
            if busy:
                running.enter_context(machine.busy_process())
            yield name, *(f"{median(rates):.1f}" for rates in rounds(bench, engines, 1, 8)[:2])


def scaling(bench: Bench) -> Iterator[Row]:
    yield (
        "One decoded token",
        "Barriers",
        "Serial phases",
        "Serial ms",
        "Parallel ms on one core",
        "Bound on 16 cores",
    )
    for shape in ("1.1b", "smollm2"):
        found = result(engine("serial", bench.model(shape, "q4_0")))
        serial, parallel = found["serial_seconds"], found["seconds"] - found["serial_seconds"]
        times = (
            f"{1e3 * serial:.2f}",
            f"{1e3 * parallel:.1f}",
            f"{found['seconds'] / (serial + parallel / 16):.1f} times",
        )
        yield f"{shape} q4_0", str(found["phases"]), str(found["serial_phases"]), *times
