"""What all the tables share: the options of a run, and the ways to start a program."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import models

HERE = Path(__file__).parent
Row = tuple[str, ...]


@dataclass(eq=False)
class Bench:
    folder: Path
    threads: int
    rounds: int
    calibrated: list[str]
    outtypes: list[str]
    # Holds avx2/, a second llama-cpp-python; llama.cpp/, its sources; release/, an earlier ggmlkit.
    peers: Path
    effort: str = "medium"  # of the calibrations whose KL is measured

    def model(self, *description: str) -> Path:
        path = models.build(self.folder, *description)
        os.sync()  # or the writing would still go on during the measurement
        return path


def engine(*arguments: object) -> list[str]:
    return [sys.executable, str(HERE / "engines.py"), *map(str, arguments)]


def program(name: str, *arguments: object) -> list[str]:
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def result(command: list[str], **options: object) -> dict:
    return json.loads(subprocess.run(command, check=True, capture_output=True, **options).stdout)
