"""The output folder of transformers' Trainer: a folder checkpoint-STEP for each save."""

import re
from collections.abc import Iterable
from pathlib import Path

from . import adapter_files
from .cards import TRAINER_CHECKPOINT
from .hf.read import has_model
from .reading.documents import Document

# Torch files that hold no model.
STATE = re.compile(
    r"training_args\.bin|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_\d+)?\.pth"
)


def by_step(names: Iterable[str]) -> list[str]:
    return sorted(
        filter(TRAINER_CHECKPOINT.fullmatch, names),
        key=lambda name: int(name.removeprefix("checkpoint-")),
    )


def _has_weights(folder: Path) -> bool:
    return folder.is_dir() and (has_model(folder) or adapter_files.weights_in(folder) is not None)


def latest_checkpoint(folder: Path) -> tuple[Path, str] | None:
    """The last save that got as far as the weights, and a note that says so."""
    names = by_step(path.name for path in folder.iterdir())
    saved = [name for name in names if _has_weights(folder / name)]
    if not saved:
        return None
    note = f"opened {saved[-1]}, the latest of the trainer's {len(saved)} checkpoints."
    if names[-1] != saved[-1]:
        note += f" {names[-1]} has no weights."
    state = Document.read(folder / saved[-1] / "trainer_state.json", optional=True)
    best = Path(state.get("best_model_checkpoint", "").replace("\\", "/")).name
    if best in saved[:-1]:
        note += f" The trainer found {best} best: name that folder to open it."
    return folder / saved[-1], note
