"""Measure ggmlkit and llama.cpp in turn, on the same files with the same threads. Prints Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

import fidelity
import machine
import models
import numpy as np

import ggmlkit
from ggmlkit.architectures import family_of
from ggmlkit.host import thread_count
from ggmlkit.kernels.isa import host

HERE = Path(__file__).parent
DEMO = HERE.parent / "fixtures" / "demo-q4_0.bin"
PEER_FLAGS = {"avx2": "AVX2 = 1", "avx512f": "AVX512 = 1", "avx512_vnni": "AVX512_VNNI = 1", "asimddp": "DOTPROD = 1"}
Row = tuple[str, ...]


def engine(*arguments: object) -> list[str]:
    return [sys.executable, str(HERE / "engines.py"), *map(str, arguments)]


def program(name: str, *arguments: object) -> list[str]:
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def result(command: list[str]) -> dict:
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def bytes_per_token(path: Path) -> int:
    """All the weights, but for embeddings of which only one row is read, and experts that are not chosen."""
    checkpoint = ggmlkit.load(path, canonical=True)
    config = family_of(checkpoint).of(checkpoint)
    sizes = {name: round(t.nbytes * config.share_in_use(name)) for name, t in checkpoint.tensors.items()}
    sizes.pop("position_embd.weight", None)
    return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)


@dataclass
class Bench:
    folder: Path
    threads: int
    rounds: int
    calibrated: list[str]
    outtypes: list[str]

    def model(self, *description: str) -> Path:
        path = models.build(self.folder, *description)
        os.sync()  # or the writing would still go on during the measurement
        return path

    def speeds(self, *contenders: str, depth: int = 0) -> dict[str, list[np.ndarray]]:
        found = result(engine("speeds", self.threads, self.rounds, depth, *contenders))
        return {work: list(np.array(rates)) for work, rates in found.items()}

    def running(self) -> Iterator[Row]:
        cases = [("1.1b", outtype, 0) for outtype in ("q4_0", "q8_0", "q4_k_m", "f16")]
        cases += [("smollm2", "q4_0", 0), ("smollm2", "q8_0", 0), ("15m", "f32", 0)]
        return self._race([*cases, ("smollm2", "q4_0", 2000), ("smollm2", "q8_0", 2000)])

    def families(self) -> Iterator[Row]:
        shapes, outtypes = ("gpt2", "qwen3-0.6b", "gemma3-1b"), ("q4_0", "q8_0", "q4_k_m")
        return self._race([(shape, outtype, 0) for shape in shapes for outtype in outtypes])

    def mixtures(self) -> Iterator[Row]:
        return self._race(
            [(shape, outtype, 0) for shape in ("moe-3b", "qwen3.5-0.8b") for outtype in ("q4_0", "q4_k_m")]
        )

    def _race(self, cases: list[tuple[str, str, int]]) -> Iterator[Row]:
        yield "Tokens per second", "ggmlkit", "llama.cpp", "Ratio", "Share of the read rate"
        for shape, outtype, depth in cases:
            path = self.model(shape, outtype)
            rates = self.speeds(f"ours={path}", f"peer={path}", depth=depth)
            (read,) = rates.pop("read")
            for work, (ours, theirs) in rates.items():
                name = f"{shape} {outtype} {work}" + f" after {depth:,} tokens" * bool(depth)
                share = f"{median(ours * bytes_per_token(path) / read):.0%} of {median(read) / 1e9:.0f} GB/s"
                figures = f"{median(ours):.1f}", f"{median(theirs):.1f}", f"{median(ours / theirs):.2f}"
                yield name, *figures, share if work == "decode" and not depth else ""

    def layouts(self) -> Iterator[Row]:
        yield "1.1b in place", "Decode, tokens/s", "GB/s", "Against GGUF q4_0"
        files = [("q4_0", "gguf"), ("q4_0", "ggml"), ("q4_1", "ggml"), ("q8_0", "llama2c-v2")]
        paths = [self.model("1.1b", *file) for file in files]
        speeds = self.speeds(*(f"ours={path}" for path in paths))["decode"]
        rates = [speed * bytes_per_token(path) for speed, path in zip(speeds, paths)]
        for (outtype, to), speed, rate in zip(files, speeds, rates):
            share = median(rate / rates[0])
            yield f"{to} {outtype}", f"{median(speed):.1f}", f"{median(rate) / 1e9:.1f}", f"{share:.0%}"

    def processes(self) -> Iterator[Row]:
        yield "Whole process, seconds", "ggmlkit", "Peer", "Ratio"
        source, out = self.model("1.1b", "f16"), self.folder / "quantised.gguf"
        for outtype in ("q4_0", "q8_0", "q4_k_m"):
            command = program("ggmlkit", "convert", source, out, "--outtype", outtype, "--threads", self.threads)
            ours, theirs = machine.seconds(command, engine("quantise", source, out, outtype, self.threads), before=out)
            yield f"quantise 1.1b f16 to {outtype}", f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}"
        out.unlink()
        path = self.model("smollm2", "q4_0")
        ours, theirs = machine.seconds(program("ggmlkit", "inspect", path), program("gguf-dump", path), runs=9)
        yield "inspect SmolLM2 (peer: gguf-dump)", f"{ours:.3f}", f"{theirs:.2f}", f"{theirs / ours:.1f}"
        first_token = program("ggmlkit", "eval", DEMO, "-i", "ROMEO: But soft, what light", "--max-tokens", 1)
        with tempfile.TemporaryDirectory() as cache:
            for name, runs in (("cold", 1), ("warm", 5)):
                (seconds,) = machine.seconds(first_token, runs=runs, env=os.environ | {"NUMBA_CACHE_DIR": cache})
                yield f"first token of the demo, {name} kernel cache", f"{seconds:.2f}", "", ""

    def memory(self) -> Iterator[Row]:
        yield "Peak anonymous memory, MB", "1.1b", "11b"
        for description in (("q4_0", "gguf"), ("f16", "gguf"), ("q4_0", "ggml"), ("q8_0", "llama2c-v2")):
            command = program("ggmlkit", "eval", self.model("1.1b", *description), "--bench", "--threads", self.threads)
            machine.seconds(command, runs=1)  # compiling is not what is measured
            yield f"eval --bench, {' '.join(description[::-1])}", f"{machine.anonymous_bytes(command) / 1e6:.0f}", ""
        small = models.SHAPES["1.1b"][0]
        large = small.changed(
            embedding_length=5120, feed_forward_length=13824, layer_count=36, head_count=80, kv_head_count=40
        )
        for to, outtype in models.CONVERSIONS:
            peaks = [self._converting(config, to, outtype) for config in (small, large)]
            yield f"convert to {to} {outtype}", *(f"{peak / 1e6:.0f}" for peak in peaks)

    def folders(self) -> Iterator[Row]:
        yield "Peak anonymous memory, MB", "Tokens", "Folder to q4_k_m", "And back to bf16"
        folders = {shape: models.folder_with_tokenizer(self.folder, shape) for shape in ("qwen3-0.6b", "gemma3-1b")}
        for shape, source in ({"gpt2": models.PUBLISHED["gpt2"]} | folders).items():
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                gguf, back = Path(scratch, "out.gguf"), Path(scratch, "back")
                commands = [
                    program("ggmlkit", "convert", source, gguf, "--outtype", "q4_k_m", "--force"),
                    program("ggmlkit", "convert", gguf, back, "--to", "hf", "--outtype", "bf16", "--force"),
                ]
                machine.seconds(*commands, runs=1)
                peaks = [f"{machine.anonymous_bytes(command) / 1e6:.0f}" for command in commands]
                yield shape, f"{len(ggmlkit.load(gguf).vocabulary):,}", *peaks

    def experts(self) -> Iterator[Row]:
        yield "Folder to q4_k_m", "GB in", "GB out", "Seconds", "Anonymous MB"
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            config, out = models.QWEN3_30B, Path(scratch, "out.gguf")
            flags = [out, "--outtype", "q4_k_m", "--threads", self.threads, "--force"]
            small = models.sparse_file(Path(scratch, "small"), config.changed(layer_count=1, expert_count=8), "hf")
            machine.seconds(program("ggmlkit", "convert", small, *flags), runs=1)  # compiling is not what is measured
            source, start = models.sparse_file(Path(scratch, "source"), config, "hf"), time.perf_counter()
            peak = machine.anonymous_bytes(program("ggmlkit", "convert", source, *flags))
            sizes = (sum(file.stat().st_size for file in files) / 1e9 for files in (source.iterdir(), [out]))
            cost = f"{time.perf_counter() - start:.0f}", f"{peak / 1e6:.0f}"
            yield "Qwen3-30B-A3B's shape", *(f"{size:.1f}" for size in sizes), *cost

    def merging(self) -> Iterator[Row]:
        yield "1.1b f16 and a rank-16 adapter", "Alone, seconds", "Merging, seconds", "Ratio", "Anonymous MB"
        source, adapter, out = (
            self.model("1.1b", "f16"),
            models.adapter(self.folder, "1.1b", 16),
            self.folder / "out.gguf",
        )
        for outtype in ("q4_0", "q8_0", "q4_k_m"):
            alone = program(
                "ggmlkit", "convert", source, out, "--outtype", outtype, "--threads", self.threads, "--force"
            )
            merging = [*alone, "--lora", str(adapter)]
            times, peak = machine.seconds(alone, merging, runs=5, before=out), machine.anonymous_bytes(merging)
            yield f"to {outtype}", *(f"{each:.2f}" for each in (*times, times[1] / times[0])), f"{peak / 1e6:.0f}"

    def calibration(self) -> Iterator[Row]:
        yield "Mean KL: a play, a manual, Python", "MB", "llama-quantize", "ggmlkit", "Ratio"
        for name in self.calibrated:
            source = models.PUBLISHED[name]
            peer = fidelity.Peer(self.folder / f"{name}-fidelity", source, self.threads)
            flags = ["--outtype", ",".join(self.outtypes), "--calibrate", "auto", "--threads", self.threads, "--force"]
            result(program("ggmlkit", "convert", source, peer.folder / "ours-{type}.gguf", *flags, "--json"))
            for outtype in self.outtypes:
                files = peer.quantised(outtype), peer.folder / f"ours-{outtype}.gguf"
                theirs, ours = map(peer.divergences, files)
                sizes = ", ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files)
                figures = (", ".join(f"{kl:.3f}" for kl in each) for each in (theirs, ours))
                yield f"{name} {outtype}", sizes, *figures, f"{geometric_mean(ours / theirs):.2f}"

    def calibrating(self) -> Iterator[Row]:
        yield "Calibrating to q4_0", "Seconds", "Anonymous MB"
        config, storage, tied = models.SHAPES["1.1b"]
        shallow = models.random_checkpoint(config.changed(layer_count=4), storage, tied)
        sources = {
            "smollm2": self.model("smollm2", "f16"),
            "1.1b, 4 of its 22 layers": ggmlkit.convert(shallow, self.folder / "4.gguf", force=True, lossy=True).files[
                0
            ],
            "1.1b": self.model("1.1b", "f16"),
        }
        for name, source in sources.items():
            flags = ["--outtype", "q4_0", "--calibrate", "auto", "--threads", self.threads, "--force", "--lossy"]
            start = time.perf_counter()
            peak = machine.anonymous_bytes(program("ggmlkit", "convert", source, self.folder / "out.gguf", *flags))
            yield name, f"{time.perf_counter() - start:.0f}", f"{peak / 1e6:.0f}"

    def _converting(self, config: models.Llama, to: str, outtype: str) -> int:
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            source, out = models.sparse_file(Path(scratch, "source.gguf"), config), Path(scratch, "out")
            flags = ["--to", to, "--outtype", outtype, "--threads", self.threads, "--lossy", "--force"]
            command = program("ggmlkit", "convert", source, out, *flags)
            if config is models.SHAPES["1.1b"][0]:
                machine.seconds(command, runs=1)
            return machine.anonymous_bytes(command)


def main() -> None:
    tables = (
        "running",
        "families",
        "mixtures",
        "layouts",
        "processes",
        "memory",
        "folders",
        "experts",
        "merging",
        "calibration",
        "calibrating",
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=tables, help=f"of {', '.join(tables)}")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="it needs 35 GB")
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--calibrated", nargs="+", default=list(models.PUBLISHED), choices=models.PUBLISHED)
    parser.add_argument("--outtypes", nargs="+", default=["q4_0", "q4_k_m", "iq4_xs", "q3_k_m"], help="to calibrate")
    options = parser.parse_args()
    (name, flags), peer = machine.processor(), result(engine("features"))
    if missing := [flag for flag, mark in PEER_FLAGS.items() if flag in flags and mark not in peer["features"]]:
        sys.exit(f"llama.cpp was built without {', '.join(missing)}. Compile it here, as `make bench` does.")
    print(f"{name}, {options.threads} threads, {host().name} kernels; llama-cpp-python {peer['version']}")
    options.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.folder, options.threads, options.rounds, options.calibrated, options.outtypes)
    for table in options.tables:
        rows = getattr(bench, table)()
        header = next(rows)
        print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
