"""A model's card, README.md: its header, and the name that the model goes by."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint
from ..checkpoint.checkpoint import Lineage
from ..errors import Error
from . import adapter_files
from .reading.plain_text import read_text

CARD = "README.md"
LONGEST_HEADER = 1 << 18  # characters, with YAML's aliases spelt out
TRAINER_CHECKPOINT = re.compile(r"checkpoint-(\d{1,18})")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_LISTS = (
    "tags",
    "language",
    "languages",
    "pipeline_tag",
    "base_model",
    "base_models",
    "dataset",
    "datasets",
)


def home(source: Checkpoint) -> tuple[Path | None, str]:
    """The card beside a folder's weights or above a trainer's checkpoint; and the model's name."""
    if not source.files:
        return None, ""
    if source.format != "hf" and adapter_files.CONFIG not in source.metadata:
        return None, str(source.metadata.get("general.name") or source.files[0].stem)
    folders = [source.files[0].absolute().parent]
    if TRAINER_CHECKPOINT.fullmatch(folders[0].name):
        folders.append(folders[0].parent)
    name = folders[-1].name
    if folders[-1].parent.name == "snapshots":  # of the hub's cache
        name = folders[-1].parents[1].name.rpartition("--")[2]
    cards = [folder / CARD for folder in folders if (folder / CARD).is_file()]
    return next(iter(cards), None), name


def _parsed(path: Path) -> dict[Any, Any]:
    """All as text. YAML's own types would make a number of a version, and false of Norwegian."""
    import yaml

    found = _HEADER.match(read_text(path).replace("\r\n", "\n")[:LONGEST_HEADER])
    try:
        values = yaml.load(found[1].replace("\t", "  "), yaml.BaseLoader) if found else None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        problem = getattr(error, "problem", error)
        raise Error(f"the header of {path} is not valid YAML ({problem}).") from None
    return values if isinstance(values, dict) else {}


def header(path: Path) -> dict[str, Any]:
    """Its texts, and its lists of them."""
    found: dict[str, Any] = {}
    size = 0
    for key, value in _parsed(path).items():
        items = value if isinstance(value, list) else [value]
        texts = [item for item in items if isinstance(item, str) and item not in ("", "null", "~")]
        size += len(items) + sum(map(len, texts))
        if size > LONGEST_HEADER:
            raise Error(f"the header of {path} has over {LONGEST_HEADER:,} characters.")
        if re.search("[\ud800-\udfff]", "".join(texts)):
            raise Error(f"the header of {path} has an escape that is no character.")
        if texts:
            found[key] = texts if key in _LISTS else ",".join(texts)
    return found


def base_name(lineage: Lineage) -> str:
    """Its name on the hub, if an adapter knows that."""
    for adapter in lineage.adapters:
        name = adapter_files.base_name(adapter) or ""
        if HUB_NAME.fullmatch(name) and not Path(name).exists():
            return name
    return home(lineage.base)[1]


def fine_tune_name(lineage: Lineage) -> str:
    return " + ".join(home(adapter)[1] for adapter in lineage.adapters)


def fine_tune_card(lineage: Lineage) -> bytes:
    """Its base's terms go on holding, unless an adapter's card has others."""
    import yaml

    values: dict[str, Any] = {}
    for source in (lineage.base, *lineage.adapters):
        card = home(source)[0]
        with suppress(Error):
            stated = header(card) if card else {}
            values |= {key: value for key, value in stated.items() if key.startswith("license")}
    values["model_name"] = fine_tune_name(lineage)
    if HUB_NAME.fullmatch(base_name(lineage)):
        values |= {"base_model": base_name(lineage), "base_model_relation": "finetune"}
    text = (
        f"---\n{yaml.safe_dump(values, allow_unicode=True)}---\n\nA model with its LoRA adapter "
        "merged in.\n"
    )
    return text.encode()
