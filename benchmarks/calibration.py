"""What a calibration gains, and what it costs."""

import time
from collections.abc import Iterator
from statistics import geometric_mean

import fidelity
import machine
import models
from setting import Bench, Row, program, result

import ggmlkit


def calibration(bench: Bench) -> Iterator[Row]:
    yield "Mean KL: a play, a manual, Python", "MB", "llama-quantize", "ggmlkit", "Ratio"
    for name in bench.calibrated:
        source = models.PUBLISHED[name]
        peer = fidelity.Peer(bench.folder / f"{name}-fidelity", source, bench.threads)
        flags = [
            "--outtype",
            ",".join(bench.outtypes),
            "--calibrate",
            "auto",
            "--threads",
            bench.threads,
            "--force",
        ]
        result(
            program(
                "ggmlkit", "convert", source, peer.folder / "ours-{type}.gguf", *flags, "--json"
            )
        )
        for outtype in bench.outtypes:
            files = peer.quantised(outtype), peer.folder / f"ours-{outtype}.gguf"
            theirs, ours = map(peer.divergences, files)
            sizes = ", ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files)
            figures = (", ".join(f"{kl:.3f}" for kl in each) for each in (theirs, ours))
            yield f"{name} {outtype}", sizes, *figures, f"{geometric_mean(ours / theirs):.2f}"


def calibrating(bench: Bench) -> Iterator[Row]:
    yield "Calibrating to q4_0", "Seconds", "Anonymous MB"
    config, storage, tied = models.SHAPES["1.1b"]
    shallow, four_layers = (
        models.random_checkpoint(config.changed(layer_count=4), storage, tied),
        bench.folder / "4.gguf",
    )
    ggmlkit.convert(shallow, four_layers, force=True, lossy=True)
    sources = {name: bench.model(name, "f16") for name in ("1.1b", "smollm2")} | {
        "1.1b, 4 of its 22 layers": four_layers
    }
    for name, source in sources.items():
        flags = [
            "--outtype",
            "q4_0",
            "--calibrate",
            "auto",
            "--threads",
            bench.threads,
            "--force",
            "--lossy",
        ]
        start = time.perf_counter()
        peak = machine.anonymous_bytes(
            program("ggmlkit", "convert", source, bench.folder / "out.gguf", *flags)
        )
        yield name, f"{time.perf_counter() - start:.0f}", f"{peak / 1e6:.0f}"
