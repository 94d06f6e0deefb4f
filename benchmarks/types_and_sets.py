"""Each type of weights on each instruction set that the host has, beside llama.cpp.

One race of a type gives its row in both tables.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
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
    read: np.ndarray  # the rate at which memory could give the weights

    def cells(self, name: str) -> Row:
        ours, theirs = self.ours[name], self.theirs.get(name, self.theirs[host().name])
        return f"{median(ours):.1f}", f"{median(ours / theirs):.2f}"


def _sets() -> list[str]:
    """The host's best comes first."""
    _, flags = machine.processor()
    lesser = (name for name, flag in LESSER_SETS.items() if flag in flags)
    return list(dict.fromkeys([host().name, *lesser]))


def _with_peers() -> list[str]:
    return [name for name in _sets() if name in (host().name, AVX2)]


def _for_prompts() -> list[str]:
    return [*[AMX] * ("amx_int8" in machine.processor()[1]), *_with_peers()]


@cache
def _peer_environment(bench: Bench, name: str) -> dict[str, str]:
    if name == host().name:
        return {}
    peer = {"PYTHONPATH": str(bench.peers / AVX2)}
    features = result(engine("features"), env=os.environ | peer)["features"]
    if "AVX2 = 1" not in features or "VNNI" in features or "AVX512" in features:
        sys.exit(f"{bench.peers / AVX2} holds no llama.cpp for AVX2 alone. Run `make bench`.")
    return peer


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
            for name in _with_peers()
            for kind in ("peer", "peer-flash")
        ]

        def race(names: list[str], *sizes: int) -> Race:
            *rates, read = rounds(bench, [*map(ours.get, names), *peers], *sizes)
            pairs = zip(rates[len(names) :: 2], rates[len(names) + 1 :: 2])
            theirs = {name: max(pair, key=median) for name, pair in zip(_with_peers(), pairs)}
            return Race(dict(zip(names, rates)), theirs, read / bytes_per_token(path))

        return race(_sets(), 1, DECODE), race(_for_prompts(), PROMPT, 1)


def decoding(bench: Bench) -> Iterator[Row]:
    beside = (cell for name in _with_peers() for cell in (f"{name}, tokens/s", "Ratio"))
    yield "Decoding 1.1b", *beside, f"Share of the read rate: {', '.join(_sets())}", "GB/s"
    for outtype in TYPES:
        race, _ = _races(bench, outtype)
        cells = (cell for name in _with_peers() for cell in race.cells(name))
        shares = ", ".join(f"{median(rates / race.read):.0%}" for rates in race.ours.values())
        read = median(race.read) * bytes_per_token(bench.model("1.1b", outtype))
        yield outtype, *cells, shares, f"{read / 1e9:.0f}"


def prompts(bench: Bench) -> Iterator[Row]:
    names = _for_prompts()
    yield "A prompt, 1.1b", *(cell for name in names for cell in (f"{name}, tokens/s", "Ratio"))
    for outtype in TYPES:
        _, race = _races(bench, outtype)
        yield outtype, *(cell for name in names for cell in race.cells(name))
