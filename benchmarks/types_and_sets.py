"""Each type of weights on each instruction set that the host has, beside llama.cpp.

One race of a type gives its row in both tables. ik_llama.cpp joins in if the folder of peers has
its llama-bench, as ik/llama-bench for the host and ik-avx2/llama-bench for AVX2 alone.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import median
from typing import NamedTuple

import machine
import numpy as np
from setting import Bench, Row, engine, result
from speed import DECODE, PROMPT, Engine, as_on, bytes_per_token, rounds

from ggmlkit.jit.compiler.isa import host

TYPES = ["q4_0", "q4_1", "iq4_nl", "iq4_xs", "q4_k_m", "q5_0", "q5_1", "q5_k_m", "q6_k", "q8_0"]
TYPES += ["f16", "bf16", "iq2_xxs", "iq2_xs", "iq2_m", "iq3_xxs", "iq3_s"]
AVX2 = "avx2"
AMX = "amx"
# The flags of /proc/cpuinfo that each needs.
LESSER_SETS = {"avx512": "avx512bw", "avx-vnni": "avx_vnni", AVX2: "avx2"}


class Race(NamedTuple):
    """Tokens per second in each round, by the instruction set."""

    ours: dict[str, np.ndarray]
    theirs: dict[str, np.ndarray]  # with the better of flash attention on and off
    fork: dict[str, float]  # ik_llama.cpp's, with the better of repacking on and off
    read: np.ndarray  # the rate at which memory could give the weights

    def cells(self, name: str) -> Row:
        ours, theirs = self.ours[name], self.theirs.get(name, self.theirs[host().name])
        to_fork = f"{median(ours) / self.fork[name]:.2f}" if name in self.fork else ""
        return f"{median(ours):.0f}", f"{median(ours / theirs):.2f}", to_fork


def _headers(names: list[str]) -> list[str]:
    return [cell for name in names for cell in (f"{name}, tokens/s", "Ratio", "To ik")]


def _sets() -> list[str]:
    """The host's best comes first."""
    _, flags = machine.processor()
    lesser = (name for name, flag in LESSER_SETS.items() if flag in flags)
    return list(dict.fromkeys([host().name, *lesser]))


def with_peers() -> list[str]:
    return [name for name in _sets() if name in (host().name, AVX2)]


def _for_prompts() -> list[str]:
    return [*[AMX] * ("amx_int8" in machine.processor()[1]), *with_peers()]


@cache
def _peer_environment(bench: Bench, name: str) -> dict[str, str]:
    if name == host().name:
        return {}
    peer = {"PYTHONPATH": str(bench.peers / AVX2)}
    features = result(engine("features"), env=os.environ | peer)["features"]
    if "AVX2 = 1" not in features or "VNNI" in features or "AVX512" in features:
        sys.exit(f"{bench.peers / AVX2} holds no llama.cpp for AVX2 alone. Run `make bench`.")
    return peer


def _forks_rates(bench: Bench, path: Path, *sizes: object) -> dict[str, float]:
    """It has no Python interface, so it runs straight after the others' rounds."""
    rates = {}
    for name in with_peers():
        program = bench.peers / ("ik" if name == host().name else f"ik-{name}") / "llama-bench"
        if program.exists():
            words = [program, "-m", path, "-t", bench.threads, *sizes, "-r", 2, "-o", "json"]
            runs = (result([*map(str, words), "-rtr", repacks]) for repacks in "01")
            rates[name] = max(run["avg_ts"] for (run,) in runs)
    return rates


@cache
def _races(bench: Bench, outtype: str) -> tuple[Race, Race]:
    """Of decoding, and of a prompt."""
    path = bench.model("1.1b", outtype)
    with ExitStack() as running:

        def started(kind: str, environment: dict[str, str]) -> Engine:
            return running.enter_context(Engine(kind, path, bench.threads, **environment))

        ours = {name: started("ours", as_on(name)) for name in {*_sets(), *_for_prompts()}}
        peers = [
            started(kind, _peer_environment(bench, name))
            for name in with_peers()
            for kind in ("peer", "peer-flash")
        ]

        def race(names: list[str], prompt: int, steps: int) -> Race:
            engines = [*map(ours.get, names), *peers]
            *rates, read = rounds(bench, engines, prompt or 1, steps or 1)
            fork = _forks_rates(bench, path, "-p", prompt, "-n", steps)
            pairs = zip(rates[len(names) :: 2], rates[len(names) + 1 :: 2])
            theirs = {name: max(pair, key=median) for name, pair in zip(with_peers(), pairs)}
            return Race(dict(zip(names, rates)), theirs, fork, read / bytes_per_token(path))

        return race(_sets(), 0, DECODE), race(_for_prompts(), PROMPT, 0)


def decoding(bench: Bench) -> Iterator[Row]:
    shares = f"Share of the read rate: {', '.join(_sets())}"
    yield "Decoding 1.1b", *_headers(with_peers()), shares, "GB/s"
    for outtype in TYPES:
        race, _ = _races(bench, outtype)
        cells = (cell for name in with_peers() for cell in race.cells(name))
        shares = ", ".join(f"{median(rates / race.read):.0%}" for rates in race.ours.values())
        read = median(race.read) * bytes_per_token(bench.model("1.1b", outtype))
        yield outtype, *cells, shares, f"{read / 1e9:.0f}"


def prompts(bench: Bench) -> Iterator[Row]:
    names = _for_prompts()
    yield "A prompt, 1.1b", *_headers(names)
    for outtype in TYPES:
        _, race = _races(bench, outtype)
        yield outtype, *(cell for name in names for cell in race.cells(name))
