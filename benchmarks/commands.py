"""The tables of whole commands, from the start of a process to its end."""

import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace

import machine
import models
from setting import HERE, Bench, Row, engine, program

import ggmlkit

FIXTURES = HERE.parent / "fixtures"
WINDOWS = 4
SMOLLM = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
HEADER = "Whole process, seconds", "ggmlkit", "Peer", "Ratio"


def _row(name: str, ours: float, theirs: float) -> Row:
    return name, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}"


def converting(bench: Bench) -> Iterator[Row]:
    yield HEADER
    source, out = bench.model("1.1b", "f16"), bench.folder / "quantised.gguf"
    for outtype in ("q4_0", "q8_0", "q4_k_m"):
        command = program(
            "ggmlkit", "convert", source, out, "--outtype", outtype, "--threads", bench.threads
        )
        times = machine.seconds(
            command, engine("quantise", source, out, outtype, bench.threads), before=out
        )
        yield _row(f"quantise 1.1b f16 to {outtype}", *times)
    out.unlink()


def from_folder(bench: Bench) -> Iterator[Row]:
    yield HEADER
    folder = models.folder_with_tokenizer(bench.folder, "1.1b", "bf16")
    between, out = bench.folder / "converted.gguf", bench.folder / "quantised.gguf"
    converter = [
        sys.executable,
        bench.peers / "llama.cpp" / "convert_hf_to_gguf.py",
        folder,
        "--outfile",
        between,
    ]
    steps = (
        [*converter, "--outtype", "bf16"],
        engine("quantise", between, out, "q4_k_m", bench.threads),
    )
    ours = program(
        "ggmlkit",
        "convert",
        folder,
        out,
        "--outtype",
        "q4_k_m",
        "--threads",
        bench.threads,
        "--no-check",
    )
    theirs = ["sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)]
    times = machine.seconds(ours, before=out) + machine.seconds(theirs, runs=1, before=out)
    yield _row("1.1b bf16 folder to q4_k_m (peer: its converter, then its quantiser)", *times)
    between.unlink()
    out.unlink()


def perplexity(bench: Bench) -> Iterator[Row]:
    yield HEADER
    plain, path = bench.model("1.1b", "q4_0"), bench.folder / "1.1b-with-tokenizer.gguf"
    if not path.exists():
        ggmlkit.convert(
            replace(ggmlkit.load(plain), vocabulary=models.invented_vocabulary(32000, scored=True)),
            path,
        )
    flags = [
        "--perplexity",
        FIXTURES / "heldout.txt",
        "--chunks",
        WINDOWS,
        "--threads",
        bench.threads,
    ]
    times = machine.seconds(
        program("ggmlkit", "eval", path, *flags),
        engine("windows", plain, WINDOWS, bench.threads),
        runs=2,
    )
    yield _row(f"perplexity of 1.1b q4_0, {WINDOWS} windows", *times)


def starting(bench: Bench) -> Iterator[Row]:
    yield HEADER
    path = bench.folder / "150k-tokens.gguf"
    if not path.exists():
        ggmlkit.convert(
            models.folder_with_tokenizer(bench.folder, "qwen3-0.6b"), path, outtype="q4_0"
        )
    times = machine.seconds(program("ggmlkit", "inspect", path), runs=9) + machine.seconds(
        program("gguf-dump", path), runs=2
    )
    yield _row("inspect, 151,936 tokens (peer: gguf-dump)", *times)
    words = [
        "eval",
        str(FIXTURES / "demo-q4_0.bin"),
        "-i",
        "ROMEO: But soft, what light",
        "--max-tokens",
        "1",
    ]
    commands = (
        program("ggmlkit", *words),
        [str(bench.peers / "release" / "bin" / "ggmlkit"), *words],
    )
    with tempfile.TemporaryDirectory() as cache:
        for name, runs in (("cold", 1), ("warm", 7)):
            times = machine.seconds(
                *commands, runs=runs, env=os.environ | {"GGMLKIT_CACHE_DIR": cache}
            )
            yield _row(
                f"first token of the demo, {name} kernel cache (peer: ggmlkit's last release)",
                *times,
            )


def trying(bench: Bench) -> Iterator[Row]:
    yield "A bf16 folder to q4_k_m", "With --no-check, seconds", "By default", "More anonymous MB"
    out = bench.folder / "tried.gguf"
    # Random weights fail the try, so their source is tried as well.
    shapes = ("1.1b", "gemma3-1b")
    folders = {"smollm2-1.7b": models.PUBLISHED["smollm2-1.7b"]}
    folders |= {
        shape: models.folder_with_tokenizer(bench.folder, shape, "bf16") for shape in shapes
    }
    for shape, folder in folders.items():
        flags = ["--outtype", "q4_k_m", "--threads", bench.threads, "--force"]
        usual = program("ggmlkit", "convert", folder, out, *flags)
        commands = [*usual, "--no-check"], usual
        times = machine.seconds(*commands, before=out)
        without, with_it = map(machine.anonymous_bytes, commands)
        yield (shape, *(f"{each:.2f}" for each in times), f"{(with_it - without) / 1e6:.0f}")
    out.unlink()


def explaining(bench: Bench) -> Iterator[Row]:
    yield "--explain against the bf16 folder", "Seconds", "Anonymous MB"
    folder = models.folder_with_tokenizer(bench.folder, "1.1b", "bf16")
    path = bench.folder / "explained.gguf"
    ggmlkit.convert(folder, path, outtype="q4_k_m", force=True, check=False)
    flags = ["--against", folder, "--explain", "--threads", bench.threads]
    command = program("ggmlkit", "eval", path, *flags)
    (seconds,) = machine.seconds(command, runs=2)
    yield "1.1b q4_k_m", f"{seconds:.1f}", f"{machine.anonymous_bytes(command) / 1e6:.0f}"
    path.unlink()


def merging(bench: Bench) -> Iterator[Row]:
    yield (
        "1.1b f16 and a rank-16 adapter",
        "Alone, seconds",
        "Merging, seconds",
        "Ratio",
        "Anonymous MB",
    )
    source, adapter, out = (
        bench.model("1.1b", "f16"),
        models.adapter(bench.folder, "1.1b", 16),
        bench.folder / "out.gguf",
    )
    for outtype in ("q4_0", "q8_0", "q4_k_m"):
        alone = program(
            "ggmlkit",
            "convert",
            source,
            out,
            "--outtype",
            outtype,
            "--threads",
            bench.threads,
            "--force",
        )
        merging = [*alone, "--lora", str(adapter)]
        times, peak = (
            machine.seconds(alone, merging, runs=5, before=out),
            machine.anonymous_bytes(merging),
        )
        yield (
            f"to {outtype}",
            *(f"{each:.2f}" for each in (*times, times[1] / times[0])),
            f"{peak / 1e6:.0f}",
        )


def released(bench: Bench) -> Iterator[Row]:
    yield "SmolLM2-135M-Instruct, seconds", "Now", "Last release", "Ratio"
    out = bench.folder / "smollm2.gguf"
    threads = ["--threads", bench.threads]
    converting = ["convert", SMOLLM, out, "--outtype", "q4_k_m", "--force", *threads]
    question = ["--chat", "-i", "Tell me a long story.", "-t", 0, "--max-tokens", 200]
    chatting = ["eval", out, "--backend", "jit", *question, *threads]
    for name, words, flags in (
        ("convert to q4_k_m", converting, []),
        ("the same with --no-check", converting, ["--no-check"]),
        ("chat, 200 tokens", chatting, []),
    ):
        earlier = [str(bench.peers / "release" / "bin" / "ggmlkit"), *map(str, words)]
        yield _row(name, *machine.seconds(program("ggmlkit", *words, *flags), earlier, runs=5))
