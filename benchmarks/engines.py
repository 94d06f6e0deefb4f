"""Measurements that need a process of their own. It prints JSON.

engines.py speeds THREADS ROUNDS DEPTH ours|peer=MODEL...    a prompt and decoding, or only decoding after DEPTH tokens
engines.py quantise SOURCE OUT TYPE THREADS                  llama.cpp's quantiser
engines.py features                                          what llama.cpp was compiled for
"""

import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable

PROMPT, DECODE = 256, 32
Feed = Callable[[list[int]], object]
Rewind = Callable[[int], object]


def ours(path: str, threads: int, _positions: int) -> list[tuple[Feed, Rewind]]:
    import ggmlkit

    state = ggmlkit.Model(ggmlkit.load(path), "jit", threads=threads).start()
    return [(state.feed, state.rewind)]


def peer(path: str, threads: int, positions: int) -> list[tuple[Feed, Rewind]]:
    """llama.cpp's C interface with its defaults, which repack the weights. Flash attention is tried on and off."""
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())

    def context(flash_attention: int) -> tuple[Feed, Rewind]:
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = positions
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = flash_attention
        handle = llama.llama_init_from_model(model, settings)

        def feed(tokens: list[int]) -> None:
            ids = (ctypes.c_int32 * len(tokens))(*tokens)
            if llama.llama_decode(handle, llama.llama_batch_get_one(ids, len(tokens))):
                raise RuntimeError("llama_decode failed")
            llama.llama_get_logits(handle)

        return feed, lambda length: llama.llama_memory_seq_rm(llama.llama_get_memory(handle), 0, length, -1)

    return [context(0), context(1)]


def _rate(feed: Feed, rewind: Rewind, depth: int, feeds: list[list[int]]) -> float:
    time.sleep(0.03)  # until the last engine's threads have stopped spinning
    rewind(depth)
    start = time.perf_counter()
    for tokens in feeds:
        feed(tokens)
    return sum(map(len, feeds)) / (time.perf_counter() - start)


def speeds(threads: str, rounds: str, depth: str, *contenders: str) -> dict[str, list[list[float]]]:
    """For each kind of work and each contender, the rate in each round. They take turns, so noise harms all alike."""
    from machine import reader

    known, read = int(depth), reader(int(threads))
    ids = [(7919 * n + 13) % 30000 for n in range(known + PROMPT)]
    engines = [
        {"ours": ours, "peer": peer}[name](path, int(threads), len(ids) + 1)
        for name, _, path in (contender.partition("=") for contender in contenders)
    ]
    for feed, _ in (variant for variants in engines for variant in variants):
        feed(ids[: known or PROMPT])  # which also compiles, and warms the caches
        feed(ids[:1])
    work = {"decode": [[token] for token in ids[:DECODE]]} | ({} if known else {"prompt": [ids[:PROMPT]]})
    results: dict[str, list[list[float]]] = {"read": [[]]}
    for name, feeds in work.items():
        rates: list[list[list[float]]] = [[[] for _ in variants] for variants in engines]
        for _ in range(int(rounds)):
            for variants, lists in zip(engines, rates):
                for variant, samples in zip(variants, lists):
                    samples.append(_rate(*variant, known, feeds))
            results["read"][0] += [read()] if name == "decode" else []
        results[name] = [max(lists, key=statistics.median) for lists in rates]
    return results


def quantise(source: str, out: str, outtype: str, threads: str) -> None:
    import llama_cpp as llama

    settings = llama.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{outtype.upper()}"), int(threads)
    if llama.llama_model_quantize(source.encode(), out.encode(), ctypes.byref(settings)):
        raise RuntimeError("llama_model_quantize failed")


def features() -> dict[str, str]:
    import llama_cpp as llama

    return {"version": llama.__version__, "features": llama.llama_print_system_info().decode()}


if __name__ == "__main__":
    task, *arguments = sys.argv[1:]
    print(json.dumps({"speeds": speeds, "quantise": quantise, "features": features}[task](*arguments)))
