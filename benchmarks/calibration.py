"""What a calibration gains, and what it costs."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import geometric_mean

import fidelity
import machine
import models
from setting import HERE, Bench, Row, program, result

import ggmlkit
from ggmlkit.calibration.effort import EFFORTS, USUAL_EFFORT
from ggmlkit.checkpoint.names import EMBEDDING

LOW_BITS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_m", "iq3_xxs", "iq3_s", "tq2_0"]
PLOTTED = ["iq2_xxs", "iq2_s", "iq3_xxs", "q3_k_m", "iq4_xs", "q4_k_m", "q5_k_m"]
PLOT = HERE.parent / "docs" / "quality.svg"
COST = "Calibrating to q4_0", "Seconds", "Estimated", "Anonymous MB"
CALIBRATED = "out.gguf"
RIVALS_TYPES = ["q2_k_s", "q3_k_m", "q4_k_m"]
OURS = "ggmlkit --calibrate auto"
THEIRS = "llama-quantize with an importance matrix"
RIVAL = "AutoRound without tuning"

Point = tuple[float, float]  # bits for each weight, and the mean KL


def _peer(bench: Bench, name: str) -> fidelity.Peer:
    """With a quantised output matrix, GPT-2's error would mostly be that matrix's."""
    folder = bench.folder / f"{name}-fidelity"
    return fidelity.Peer(folder, models.PUBLISHED[name], bench.threads, exact_head=name == "gpt2")


def _converting(bench: Bench, source: object, out: Path, *flags: object) -> list[str]:
    common = ["--threads", bench.threads, "--force", "--json"]
    return program("ggmlkit", "convert", source, out, *common, *flags)


def _pairs(bench: Bench, peer: fidelity.Peer, outtypes: list[str]) -> Iterator[tuple[Path, Path]]:
    """For each type, llama-quantize's file and our calibrated one."""
    flags = ["--outtype", ",".join(outtypes), "--calibrate", "auto", *peer.head_flags]
    flags += ["--calibration-effort", bench.effort]
    result(_converting(bench, peer.source, peer.folder / "ours-{type}.gguf", *flags))
    for outtype in outtypes:
        yield peer.quantised(outtype), peer.folder / f"ours-{outtype}.gguf"


def calibration(bench: Bench) -> Iterator[Row]:
    yield "Mean KL: a play, a manual, Python", "MB", "llama-quantize", "ggmlkit", "Ratio"
    for name in bench.calibrated:
        peer = _peer(bench, name)
        for outtype, files in zip(bench.outtypes, _pairs(bench, peer, bench.outtypes)):
            theirs, ours = map(peer.divergences, files)
            sizes = ", ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files)
            figures = (", ".join(f"{kl:.3f}" for kl in each) for each in (theirs, ours))
            yield f"{name} {outtype}", sizes, *figures, f"{geometric_mean(ours / theirs):.2f}"


def _bits_in_layers(path: Path) -> float:
    tensors = ggmlkit.load(path).tensors.items()
    matrices = [each for name, each in tensors if name.startswith("blk.") and len(each.shape) > 1]
    return 8 * sum(each.nbytes for each in matrices) / sum(each.size for each in matrices)


def _point(peer: fidelity.Peer, path: Path) -> Point:
    return _bits_in_layers(path), geometric_mean(peer.divergences(path))


def _auto_round(peer: fidelity.Peer, outtype: str) -> Path:
    """Its file, with the same f16 embedding as the others have."""
    out = peer.folder / "auto-round.gguf"
    embedding = {EMBEDDING: ggmlkit.load(peer.original).tensors[EMBEDDING]}
    with tempfile.TemporaryDirectory(dir=peer.folder) as folder:
        model = models.PUBLISHED["gpt2"].removeprefix("hf:")
        words = [HERE / "rival.py", model, peer.folder / "mix.txt", outtype, folder]
        subprocess.run(program("python", *words), check=True, capture_output=True)
        (theirs,) = Path(folder).rglob("*.gguf")
        edited = ggmlkit.load(theirs).replace(tensors=embedding)
        ggmlkit.convert(edited, out, force=True, check=False)
    return out


def _plot(curves: dict[str, dict[str, Point]]) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        axes.semilogy(*zip(*sorted(points.values())), "o-", label=label)
    for outtype, point in curves[OURS].items():
        axes.annotate(outtype, point, (-4, -11), textcoords="offset points", ha="right", size=8)
    axes.set(xlabel="Bits for each weight in the layers", ylabel="KL divergence from the original")
    axes.set(title="GPT-2, run by llama.cpp. Lower is better")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ggmlkit"}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})


def curve(bench: Bench) -> Iterator[Row]:
    """It also draws the manual's plot."""
    yield "GPT-2, mean KL", "Bits in the layers", "llama-quantize", "AutoRound", "ggmlkit", "Ratio"
    peer = _peer(bench, "gpt2")
    curves: dict[str, dict[str, Point]] = {OURS: {}, THEIRS: {}}
    for outtype, (theirs, ours) in zip(PLOTTED, _pairs(bench, peer, PLOTTED)):
        curves[THEIRS][outtype] = _point(peer, theirs)
        curves[OURS][outtype] = _point(peer, ours)
    curves[RIVAL] = {outtype: _point(peer, _auto_round(peer, outtype)) for outtype in RIVALS_TYPES}
    _plot(curves)
    for outtype, (bits, ours) in curves[OURS].items():
        theirs = curves[THEIRS][outtype][1]
        rival = f"{curves[RIVAL][outtype][1]:.2g}" if outtype in curves[RIVAL] else ""
        yield outtype, f"{bits:.2f}", f"{theirs:.2g}", rival, f"{ours:.2g}", f"{ours / theirs:.2f}"


def weighing(bench: Bench) -> Iterator[Row]:
    seconds = "Seconds", "llama-quantize's", "Ratio"
    yield "gpt2 with the same importance matrix", *seconds, "KL", "llama-quantize's"
    peer = _peer(bench, "gpt2")
    files = peer.folder / "ours.gguf", peer.folder / "theirs.gguf"
    for outtype in LOW_BITS:
        flags = ["--outtype", outtype, "--imatrix", peer.matrix, "--no-check", *peer.head_flags]
        converting = _converting(bench, peer.original, files[0], *flags)
        (ours,) = machine.seconds(converting, runs=2)  # the first compiles
        (theirs,) = machine.seconds(peer.quantising(outtype, files[1]), runs=1)
        divergences = (f"{geometric_mean(peer.divergences(file)):.3f}" for file in files)
        yield outtype, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}", *divergences

    # GPT-2 in these takes little longer than Python does to start.
    large = bench.model("1.1b", "f16")
    matrix = models.even_importance(bench.folder, ggmlkit.load(large))
    for outtype in ("tq1_0", "tq2_0"):
        flags = ["--outtype", outtype, "--imatrix", matrix, "--no-check"]
        converting = _converting(bench, large, files[0], *flags)
        quantising = fidelity.quantising(large, files[1], outtype, matrix, bench.threads)
        ours, theirs = machine.seconds(converting, quantising, runs=2)
        yield f"1.1b {outtype}", f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}", "", ""


def _cost(bench: Bench, name: str, effort: str, threads: int, is_crowded: bool = False) -> Row:
    flags = ["--outtype", "q4_0", "--calibrate", "auto", "--calibration-effort", effort]
    flags += ["--lossy", "--threads", str(threads)]
    command = _converting(bench, bench.model(name, "f16"), bench.folder / CALIBRATED, *flags)
    estimate = result([*command, "--dry-run"])["estimate"]
    start = time.perf_counter()
    with machine.busy_process() if is_crowded else nullcontext():
        peak = machine.anonymous_bytes(command)
    figures = time.perf_counter() - start, estimate["seconds"], peak / 1e6
    label = f"{name}, {effort}, threads: {threads}" + ", beside a busy process" * is_crowded
    return label, *(f"{figure:.0f}" for figure in figures)


def calibrating(bench: Bench) -> Iterator[Row]:
    yield COST
    for effort in ("low", "medium"):
        yield _cost(bench, "1.1b", effort, bench.threads)


def efforts(bench: Bench) -> Iterator[Row]:
    yield *COST, "Mean KL", "Ratio to llama-quantize"
    peer = _peer(bench, "smollm2")
    theirs = geometric_mean(peer.divergences(peer.quantised("q4_0")))
    for effort, threads in [*((effort, bench.threads) for effort in EFFORTS), (USUAL_EFFORT, 1)]:
        cost = _cost(bench, "smollm2", effort, threads)
        ours = geometric_mean(peer.divergences(bench.folder / CALIBRATED))
        yield *cost, f"{ours:.3f}", f"{ours / theirs:.2f}"


def crowded_calibration(bench: Bench) -> Iterator[Row]:
    yield COST
    for is_crowded in (False, True):
        yield _cost(bench, "1.1b", "low", bench.threads, is_crowded)
