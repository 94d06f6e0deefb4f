"""What runs in a process of its own: `engines.py TASK ARGUMENTS`, where a task is one of the
functions below.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

Feed = Callable[[list[int]], object]
Rewind = Callable[[int], object]
WINDOW = 512


def _ids(count: int) -> list[int]:
    return [(7919 * n + 13) % 30000 for n in range(count)]


def _ours(path: str, threads: int, positions: int) -> tuple[Feed, Rewind]:
    import ggmlkit

    checkpoint = ggmlkit.load(path, canonical=True)
    if positions > checkpoint.config["context_length"]:
        checkpoint = checkpoint.replace(config={"context_length": positions})
    state = ggmlkit.Model(checkpoint, "jit", threads=threads).start()
    return state.feed, state.rewind


def _peers_context(path: str, threads: int, positions: int, *, flash: bool) -> Any:
    """llama.cpp's C interface with its defaults, which repack the weights."""
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = positions
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash)
    return llama.llama_init_from_model(model, settings)


def _peer(path: str, threads: int, positions: int, *, flash: bool) -> tuple[Feed, Rewind]:
    import llama_cpp as llama

    context = _peers_context(path, threads, positions, flash=flash)

    def feed(tokens: list[int]) -> None:
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama_decode failed")
        llama.llama_get_logits(context)

    return feed, lambda length: llama.llama_memory_seq_rm(
        llama.llama_get_memory(context), 0, length, -1
    )


def serve(kind: str, path: str, threads: str, depth: str, most: str) -> None:
    """Each line of input is [tokens in a feed, feeds], to follow `depth` tokens.

    It answers with their rate.
    """
    known, arguments = int(depth), (path, int(threads), int(depth) + int(most) + 1)
    feed, rewind = (
        _ours(*arguments) if kind == "ours" else _peer(*arguments, flash=kind == "peer-flash")
    )
    feed(_ids(known or 32))  # which also compiles, and warms the caches
    feed(_ids(1))
    print(flush=True)
    for line in sys.stdin:
        size, feeds = json.loads(line)
        ids = _ids(size * feeds)
        rewind(known)
        start = time.perf_counter()
        for first in range(0, len(ids), size):
            feed(ids[first : first + size])
        print(len(ids) / (time.perf_counter() - start), flush=True)
    sys.exit()


def together(path: str, threads: str, rounds: str, *counts: str) -> dict[str, list[float]]:
    """The rate of `generate_many` in each round, for each count of sequences."""
    import models

    import ggmlkit

    checkpoint = replace(
        ggmlkit.load(path), vocabulary=models.invented_vocabulary(32000, scored=True)
    )
    model = ggmlkit.Model(checkpoint, "jit", threads=int(threads))
    rates: dict[str, list[float]] = {count: [] for count in counts}
    for count in counts * (1 + int(rounds)):
        start = time.perf_counter()
        generations = model.generate_many(
            [[token] for token in _ids(int(count))], max_tokens=16, temperature=0
        )
        rates[count].append(
            sum(len(each.tokens) for each in generations) / (time.perf_counter() - start)
        )
    return {count: samples[1:] for count, samples in rates.items()}


def serial(path: str) -> dict[str, float]:
    """A decoding step on one thread; and then again with only Python and the phases that are one
    task.
    """
    import ggmlkit
    from ggmlkit.jit.runtime.program import Program

    model = ggmlkit.Model(ggmlkit.load(path), "jit", threads=1)

    def seconds() -> float:
        state, times = model.start(), []
        for token in _ids(32):
            start = time.perf_counter()
            state.feed([token])
            times.append(time.perf_counter() - start)
        return sorted(times)[len(times) // 2]

    whole = seconds()
    (binding,) = model.runner.backend._bindings.values()
    (program,) = (stage for stage in binding.stages if isinstance(stage, Program))
    phases, program.phases = (
        len(program.phases),
        [phase for phase in program.phases if phase.pieces == 1],
    )
    del program.addresses
    # Its logits now mean nothing, and need not be finite.
    model.runner.run = lambda batch: next(iter(model.runner.backend.run(batch).values()))
    return {
        "seconds": whole,
        "phases": phases,
        "serial_seconds": seconds(),
        "serial_phases": len(program.phases),
    }


def windows(path: str, count: str, threads: str) -> None:
    """What llama-perplexity computes: the logits of each window's back half, and their softmax."""
    import llama_cpp as llama
    import numpy as np

    context, batch = (
        _peers_context(path, int(threads), WINDOW, flash=True),
        llama.llama_batch_init(WINDOW, 0, 1),
    )
    batch.n_tokens = WINDOW
    for n, token in enumerate(_ids(WINDOW)):
        batch.token[n], batch.pos[n], batch.logits[n] = token, n, n >= WINDOW // 2
        batch.n_seq_id[n], batch.seq_id[n][0] = 1, 0
    for _ in range(int(count)):
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (WINDOW // 2, 32000))
        np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)


def quantise(source: str, out: str, outtype: str, threads: str) -> None:
    import llama_cpp as llama

    settings = llama.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = (
        getattr(llama, f"LLAMA_FTYPE_MOSTLY_{outtype.upper()}"),
        int(threads),
    )
    if llama.llama_model_quantize(source.encode(), out.encode(), ctypes.byref(settings)):
        raise RuntimeError("llama_model_quantize failed")


def features() -> dict[str, str]:
    import llama_cpp as llama

    return {"version": llama.__version__, "features": llama.llama_print_system_info().decode()}


if __name__ == "__main__":
    task, *arguments = sys.argv[1:]
    print(
        json.dumps(
            {
                each.__name__: each
                for each in (serve, together, serial, windows, quantise, features)
            }[task](*arguments)
        )
    )
