"""One measurement, by ggmlkit or by llama.cpp, in a process of its own. It prints JSON.

engines.py ours|peer MODEL THREADS [DEPTH]     a prompt and decoding, or only decoding after DEPTH tokens
engines.py quantise SOURCE OUT TYPE THREADS    llama.cpp's quantiser
engines.py features                            what llama.cpp was compiled for
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable

PROMPT, DECODE, RUNS = 256, 64, 3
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


def measure(engine: str, path: str, threads: str, depth: str = "0") -> dict[str, float]:
    known = int(depth)
    ids = [(7919 * n + 13) % 30000 for n in range(known + PROMPT)]
    best = {"prompt": 0.0, "decode": 0.0}
    work = {"decode": [[token] for token in ids[:DECODE]]} | ({} if known else {"prompt": [ids[:PROMPT]]})
    for feed, rewind in {"ours": ours, "peer": peer}[engine](path, int(threads), len(ids)):
        feed(ids[: known or PROMPT])  # it also warms the caches
        for name, feeds in [*work.items()] * RUNS:
            rewind(known)
            start = time.perf_counter()
            for tokens in feeds:
                feed(tokens)
            best[name] = max(best[name], sum(map(len, feeds)) / (time.perf_counter() - start))
    return best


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
    others = {"quantise": quantise, "features": features}
    print(json.dumps(others[task](*arguments) if task in others else measure(task, *arguments)))
