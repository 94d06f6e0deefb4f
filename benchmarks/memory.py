"""The tables of memory that no file backs."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import machine
import models
from setting import Bench, Row, program

import ggmlkit


def _converting(bench: Bench, config: models.Llama, to: str, outtype: str) -> int:
    with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
        source, out = models.sparse_file(Path(scratch, "source.gguf"), config), Path(scratch, "out")
        flags = ["--to", to, "--outtype", outtype, "--threads", bench.threads, "--lossy", "--force"]
        command = program("ggmlkit", "convert", source, out, *flags)
        if config is models.SHAPES["1.1b"][0]:
            machine.seconds(command, runs=1)
        return machine.anonymous_bytes(command)


def memory(bench: Bench) -> Iterator[Row]:
    yield "Peak anonymous memory, MB", "1.1b", "11b"
    for description in (
        ("q4_0", "gguf"),
        ("f16", "gguf"),
        ("q4_0", "ggml"),
        ("q8_0", "llama2c-v2"),
    ):
        command = program(
            "ggmlkit",
            "eval",
            bench.model("1.1b", *description),
            "--bench",
            "--threads",
            bench.threads,
        )
        machine.seconds(command, runs=1)  # compiling is not what is measured
        yield (
            f"eval --bench, {' '.join(description[::-1])}",
            f"{machine.anonymous_bytes(command) / 1e6:.0f}",
            "",
        )
    small = models.SHAPES["1.1b"][0]
    large = small.changed(
        embedding_length=5120,
        feed_forward_length=13824,
        layer_count=36,
        head_count=80,
        kv_head_count=40,
    )
    for to, outtype in models.CONVERSIONS:
        peaks = [_converting(bench, config, to, outtype) for config in (small, large)]
        yield f"convert to {to} {outtype}", *(f"{peak / 1e6:.0f}" for peak in peaks)


def folders(bench: Bench) -> Iterator[Row]:
    yield "Peak anonymous memory, MB", "Tokens", "Folder to q4_k_m", "And back to bf16"
    folders = {
        shape: models.folder_with_tokenizer(bench.folder, shape)
        for shape in ("qwen3-0.6b", "gemma3-1b")
    }
    for shape, source in ({"gpt2": models.PUBLISHED["gpt2"]} | folders).items():
        with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
            gguf, back = Path(scratch, "out.gguf"), Path(scratch, "back")
            commands = [
                program(
                    "ggmlkit",
                    "convert",
                    source,
                    gguf,
                    "--outtype",
                    "q4_k_m",
                    "--force",
                    "--no-check",
                ),
                program(
                    "ggmlkit",
                    "convert",
                    gguf,
                    back,
                    "--to",
                    "hf",
                    "--outtype",
                    "bf16",
                    "--force",
                    "--no-check",
                ),
            ]
            machine.seconds(*commands, runs=1)
            peaks = [f"{machine.anonymous_bytes(command) / 1e6:.0f}" for command in commands]
            yield shape, f"{len(ggmlkit.load(gguf).vocabulary):,}", *peaks


def experts(bench: Bench) -> Iterator[Row]:
    yield "Folder to q4_k_m", "GB in", "GB out", "Seconds", "Anonymous MB"
    with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
        config, out = models.QWEN3_30B, Path(scratch, "out.gguf")
        flags = [out, "--outtype", "q4_k_m", "--threads", bench.threads, "--force"]
        small = models.sparse_file(
            Path(scratch, "small"), config.changed(layer_count=1, expert_count=8), "hf"
        )
        # Compiling is not what is measured.
        machine.seconds(program("ggmlkit", "convert", small, *flags), runs=1)
        source, start = (
            models.sparse_file(Path(scratch, "source"), config, "hf"),
            time.perf_counter(),
        )
        peak = machine.anonymous_bytes(program("ggmlkit", "convert", source, *flags))
        sizes = (
            sum(file.stat().st_size for file in files) / 1e9 for files in (source.iterdir(), [out])
        )
        cost = f"{time.perf_counter() - start:.0f}", f"{peak / 1e6:.0f}"
        yield "Qwen3-30B-A3B's shape", *(f"{size:.1f}" for size in sizes), *cost


# The result would take 400 GB, so the disk is said to have room, and the conversion is stopped.
_BEGINNING = """
import shutil, sys, ggmlkit
source, out, threads, enough = sys.argv[1:]
usage = shutil.disk_usage(".")._replace(free=1 << 50)
shutil.disk_usage = lambda folder: usage
def stop(done, total):
    if done > float(enough):
        sys.exit()
ggmlkit.convert(source, out, outtype="q4_k_m", threads=int(threads), progress=stop)
"""


def deepseek(bench: Bench) -> Iterator[Row]:
    yield "An FP8 folder to q4_k_m", "GB in", "GB written", "Seconds", "Anonymous MB"
    enough = 9e9  # the embedding, the three dense layers, and the first with experts
    with tempfile.TemporaryDirectory(dir=bench.folder) as scratch:
        source = models.sparse_fp8_folder(Path(scratch, "source"), models.DEEPSEEK_V3)
        out = Path(scratch, "out.gguf")
        start = time.perf_counter()
        peak = machine.anonymous_bytes(
            program("python", "-c", _BEGINNING, source, out, bench.threads, enough)
        )
        seconds = time.perf_counter() - start
        size = sum(file.stat().st_size for file in source.iterdir())
        sizes = f"{size / 1e9:.0f}", f"{enough / 1e9:.0f}"
        yield "DeepSeek V3's shape", *sizes, f"{seconds:.0f}", f"{peak / 1e6:.0f}"
