"""What 4 bits cost in an MLX folder, beside mlx-lm's own quantiser."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import models
from setting import HERE, Bench, Row

import ggmlkit


def _row(label: str, folder: Path, original: ggmlkit.Model) -> Row:
    """In float32, so that only the weights differ."""
    text = (HERE.parent / "fixtures" / "heldout.txt").read_text("utf-8")
    model = ggmlkit.Model(ggmlkit.load(folder), "numpy")
    found = ggmlkit.perplexity(model, text, chunks=4, against=original)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return label, f"{size / 1e6:.1f}", f"{found.kl_mean:.3f}", f"{found.top1_agreement:.0%}"


def mlx(bench: Bench) -> Iterator[Row]:
    import mlx_lm

    yield "smollm2, 4 bits in groups of 64", "MB", "Mean KL", "Same top token"
    source = ggmlkit.load(models.PUBLISHED["smollm2"])
    original = ggmlkit.Model(source, threads=bench.threads)
    out = bench.folder / "mlx"
    shutil.rmtree(out, ignore_errors=True)
    ggmlkit.convert(source, bench.folder / "smollm2-hf", to="hf", force=True)
    mlx_lm.convert(str(bench.folder / "smollm2-hf"), str(out), quantize=True)
    yield _row("mlx-lm", out, original)
    for label, text in (("ggmlkit", None), ("ggmlkit --calibrate auto", "auto")):
        shutil.rmtree(out)
        ggmlkit.convert(
            source, out, to="mlx", outtype="int4", calibrate=text, threads=bench.threads
        )
        yield _row(label, out, original)
