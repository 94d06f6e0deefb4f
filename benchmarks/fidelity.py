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
CHARACTERS = (
    12_000  # of each text that judge. Twice as many from its other end make the importance matrix
)
WINDOW, WINDOWS = 512, 4


def _run(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, errors="replace"
    )
    return done.stdout + done.stderr


class Peer:
    """Its importance matrix is made from the kinds of text that judge: its best case."""

    def __init__(self, folder: Path, source: str, threads: int) -> None:
        self.folder, self._flags = folder, ["-c", WINDOW, "-t", threads]
        self._original, self._matrix = folder / "f16.gguf", folder / "imatrix.gguf"
        if self._matrix.exists():
            return
        ggmlkit.convert(source, self._original, outtype="f16", force=True)
        for name, text in TEXTS.items():
            (folder / f"{name}.txt").write_text(text[:CHARACTERS], "utf-8")
            self._perplexity(self._original, name)
        mix = folder / "mix.txt"
        mix.write_text(
            "\n".join(text[CHARACTERS:][-2 * CHARACTERS :] for text in TEXTS.values()), "utf-8"
        )
        _run(
            "llama-imatrix",
            "-m",
            self._original,
            "-f",
            mix,
            "-o",
            self._matrix,
            "--no-ppl",
            *self._flags,
        )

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

    def quantised(self, outtype: str) -> Path:
        _run(
            "llama-quantize",
            "--imatrix",
            self._matrix,
            self._original,
            self.folder / "theirs.gguf",
            outtype,
        )
        return self.folder / "theirs.gguf"

    def divergences(self, model: Path) -> np.ndarray:
        reports = (self._perplexity(model, text, "--kl-divergence") for text in TEXTS)
        return np.array([float(re.findall(r"Mean +KLD: +(\S+)", report)[0]) for report in reports])
