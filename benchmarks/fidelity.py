"""llama.cpp as the rival and the judge of a quantised file. Its programs must be on PATH."""

import inspect
import re
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import ggmlkit

PLAY = Path(__file__).parents[1] / "fixtures" / "heldout.txt"
TEXTS = {
    "play": PLAY.read_text("utf-8"),
    "manual": "\n".join(topics[name] for name in ("execmodel", "types")),
    "python": inspect.getsource(subprocess),
}
# Of each text that judges. Twice as many from its other end make the importance matrix.
CHARACTERS = 12_000
WINDOW, WINDOWS = 512, 4


def _run(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, errors="replace"
    )
    return done.stdout + done.stderr


def quantising(
    source: Path, out: Path, outtype: str, matrix: Path, threads: int, *flags: str
) -> list[str]:
    words = [*flags, "--imatrix", matrix, source, out, outtype, threads]
    return ["llama-quantize", *map(str, words)]


class Peer:
    """Its importance matrix is made from the kinds of text that judge: its best case."""

    def __init__(self, folder: Path, source: str, threads: int, *, exact_head: bool) -> None:
        self.folder = folder
        self.source = source
        self.original = folder / "f16.gguf"
        self.matrix = folder / "imatrix.gguf"
        self._threads = threads
        self._flags = ["-c", WINDOW, "-t", threads]
        self._exact_head = exact_head
        if self.matrix.exists():
            return
        ggmlkit.convert(source, self.original, outtype="f16", force=True)
        for name, text in TEXTS.items():
            (folder / f"{name}.txt").write_text(text[:CHARACTERS], "utf-8")
            self._perplexity(self.original, name)
        mix = folder / "mix.txt"
        mix.write_text(
            "\n".join(text[CHARACTERS:][-2 * CHARACTERS :] for text in TEXTS.values()), "utf-8"
        )
        files = ["-m", self.original, "-f", mix, "-o", self.matrix]
        _run("llama-imatrix", *files, "--no-ppl", *self._flags)

    def _perplexity(self, model: Path, text: str, *flags: str) -> str:
        files = [
            "-f",
            self.folder / f"{text}.txt",
            "--kl-divergence-base",
            self.folder / f"{text}.logits",
        ]
        return _run(
            "llama-perplexity", "-m", model, *files, "--chunks", WINDOWS, *self._flags, *flags
        )

    @property
    def head_flags(self) -> list[str]:
        """Ours, for the same types of the embedding and the output matrix."""
        return ["--tensor-type", "token_embd=f16"] if self._exact_head else []

    def quantising(self, outtype: str, out: Path) -> list[str]:
        head = ["--token-embedding-type", "f16", "--output-tensor-type", "f16"] * self._exact_head
        return quantising(self.original, out, outtype, self.matrix, self._threads, *head)

    def quantised(self, outtype: str) -> Path:
        out = self.folder / "theirs.gguf"
        _run(*self.quantising(outtype, out))
        return out

    def divergences(self, model: Path) -> np.ndarray:
        reports = (self._perplexity(model, text, "--kl-divergence") for text in TEXTS)
        return np.array([float(re.findall(r"Mean +KLD: +(\S+)", report)[0]) for report in reports])
