"""Measure ggmlkit and llama.cpp in turn, on the same files with the same threads.

Prints Markdown tables.
"""

import argparse
import sys
from pathlib import Path

import bounds
import calibration
import commands
import embedders
import instructions
import libraries
import machine
import memory
import models
import pictures
import speed
import types_and_sets
from setting import HERE, Bench, engine, result

from ggmlkit.host import thread_count
from ggmlkit.jit.compiler.isa import host

PEER_FLAGS = {
    "avx2": "AVX2 = 1",
    "avx512f": "AVX512 = 1",
    "avx512_vnni": "AVX512_VNNI = 1",
    "amx_int8": "AMX_INT8 = 1",
    "asimddp": "DOTPROD = 1",
}
TABLES = {
    table.__name__: table
    for table in (
        types_and_sets.decoding,
        types_and_sets.prompts,
        speed.together,
        bounds.bounds,
        speed.long_context,
        speed.crowding,
        speed.scaling,
        speed.families,
        speed.mixtures,
        speed.hybrids,
        pictures.pictures,
        embedders.embedders,
        embedders.embedder_accuracy,
        speed.layouts,
        instructions.instructions,
        commands.converting,
        commands.from_folder,
        commands.perplexity,
        commands.starting,
        commands.trying,
        commands.explaining,
        commands.merging,
        commands.released,
        memory.memory,
        memory.folders,
        memory.experts,
        memory.deepseek,
        calibration.calibration,
        calibration.curve,
        libraries.mlx,
        calibration.weighing,
        calibration.efforts,
        calibration.calibrating,
        calibration.crowded_calibration,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=TABLES, help=f"of {', '.join(TABLES)}")
    parser.add_argument(
        "--folder", type=Path, default=HERE.parent / "build" / "bench", help="it needs 35 GB"
    )
    parser.add_argument(
        "--peers", type=Path, default=HERE.parent / ".peers", help="as `make bench` fills it"
    )
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--calibrated", nargs="+", default=["smollm2", "gpt2"], choices=models.PUBLISHED
    )
    parser.add_argument(
        "--outtypes", nargs="+", default=["q4_0", "q4_k_m", "iq4_xs", "q3_k_m"], help="to calibrate"
    )
    parser.add_argument("--effort", default="medium", help="to calibrate with")
    options = parser.parse_args()
    (name, flags), peer = machine.processor(), result(engine("features"))
    if missing := [
        flag for flag, mark in PEER_FLAGS.items() if flag in flags and mark not in peer["features"]
    ]:
        sys.exit(
            f"llama.cpp was built without {', '.join(missing)}. "
            "Compile it here, as `make bench` does. For AMX, set CC and CXX to clang 19."
        )
    print(
        f"{name}, {options.threads} threads, {host().name} kernels; "
        f"llama-cpp-python {peer['version']}"
    )
    options.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(
        options.folder,
        options.threads,
        options.rounds,
        options.calibrated,
        options.outtypes,
        options.peers,
        options.effort,
    )
    for table in options.tables:
        rows = TABLES[table](bench)
        header = next(rows)
        print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
