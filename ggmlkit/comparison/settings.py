"""The config values in which two models differ."""

from collections.abc import Mapping
from typing import Any

from ..checkpoint import Checkpoint
from ..formats.gguf.model_keys import RESCALED
from ..translation.config import is_same

Changes = dict[str, list[Any]]  # for each key, the two values


def changes(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Changes:
    pairs = {key: [ours.get(key), theirs.get(key)] for key in {**ours, **theirs}}
    return {key: pair for key, pair in pairs.items() if not is_same(*pair)}


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = {"architecture": checkpoint.architecture, **checkpoint.config}
    settings |= {f"sampling.{name}": value for name, value in checkpoint.sampling.items()}
    if checkpoint.format == "gguf" and checkpoint.metadata.get(RESCALED):
        settings["rescaled"] = True
    return settings


def config_changes(ours: Checkpoint, theirs: Checkpoint) -> Changes:
    return changes(_settings(ours), _settings(theirs))
