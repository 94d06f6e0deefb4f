"""The file names by which torch files make up one model."""

import re
from collections.abc import Iterable

# Tensor-parallel shards, with their settings beside them.
SHARD = re.compile(r"consolidated\.(\d\d)\.pth")
FIRST_SHARD = "consolidated.00.pth"
PARAMS = "params.json"
# One file for each step of training.
STEP = re.compile(r"model_(\d+)\.pt")


def latest_step(names: Iterable[str]) -> str | None:
    steps = {int(found[1]): found[0] for found in map(STEP.fullmatch, names) if found}
    return steps[max(steps)] if steps else None
