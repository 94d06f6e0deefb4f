"""A model's card, README.md: its header, and the name that the model goes by."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..checkpoint import Checkpoint
from ..checkpoint.checkpoint import Lineage
from ..errors import Error
from . import adapter_files
from .markdown import escaped
from .reading.plain_text import read_text

CARD = "README.md"
LONGEST_HEADER = 1 << 18  # characters, with YAML's aliases spelt out
TRAINER_CHECKPOINT = re.compile(r"checkpoint-(\d{1,18})")
HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
HUB = "https://huggingface.co/"
_CACHED = re.compile(r"models--(.+?)--(.+)")
_IN_GGUF = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
_OF_OTHER_FILES = ("safetensors", "onnx", "transformers.js", "pytorch", "gguf", "mlx")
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


def _stated(source: Checkpoint) -> dict[str, Any]:
    """The header of its card, if that can be read; or what a GGUF has kept of it."""
    card = home(source)[0]
    with suppress(Error):
        if card:
            return header(card)
    kept = {ours: source.metadata.get(f"general.{theirs}") for ours, theirs in _IN_GGUF.items()}
    values = {key: value for key, value in kept.items() if value and isinstance(value, str)}
    base = str(source.metadata.get("general.base_model.0.repo_url")).removeprefix(HUB)
    return values | ({"base_model": [base]} if HUB_NAME.fullmatch(base) else {})


def _terms(sources: Iterable[Checkpoint]) -> dict[str, Any]:
    """A base's go on holding, unless an adapter's card has others."""
    items = (item for source in sources for item in _stated(source).items())
    return {key: value for key, value in items if key.startswith("license")}


def _with_header(values: Mapping[str, Any], text: str) -> str:
    import yaml

    return f"---\n{yaml.safe_dump(dict(values), allow_unicode=True)}---\n\n{text}"


def fine_tune_card(lineage: Lineage) -> bytes:
    values = _terms([lineage.base, *lineage.adapters]) | {"model_name": fine_tune_name(lineage)}
    if HUB_NAME.fullmatch(base_name(lineage)):
        values |= {"base_model": base_name(lineage), "base_model_relation": "finetune"}
    return _with_header(values, "A model with its LoRA adapter merged in.\n").encode()


def _name_on_hub(source: Checkpoint) -> str | None:
    """Of one that lies in the hub's cache."""
    parents = source.files[0].absolute().parents if source.files else ()
    names = (_CACHED.fullmatch(each.parent.name) for each in parents if each.name == "snapshots")
    return next((f"{found[1]}/{found[2]}" for found in names if found), None)


def release_opening(model: Checkpoint, to: str, library: str | None, *, is_rounded: bool) -> str:
    """A new card's header and title. A model that is not on the hub is a fine-tune of its base."""
    lineage = model.lineage
    source = lineage.base if lineage else model
    stated = _stated(source)
    values = _terms([source, *(lineage.adapters if lineage else ())])
    name = fine_tune_name(lineage) if lineage else home(model)[1]
    on_hub = _name_on_hub(source)
    bases = [on_hub, lineage and base_name(lineage), *stated.get("base_model", ())]
    base = next((each for each in bases if each and HUB_NAME.fullmatch(each)), None)
    if base:
        values["base_model"] = base
    if base and (lineage or not on_hub):
        values["base_model_relation"] = "finetune"
    elif base and is_rounded:
        values["base_model_relation"] = "quantized"
    if library:
        values["library_name"] = library
    if "language" in stated:
        values["language"] = stated["language"]
    if "pipeline_tag" in stated:
        values["pipeline_tag"] = stated["pipeline_tag"][0]
    own = [tag for tag in stated.get("tags", ()) if tag not in _OF_OTHER_FILES]
    values["tags"] = list(dict.fromkeys([*([] if to == "hf" else [to]), "ggmlkit", *own]))
    origin = f"\n\nIt comes from [{escaped(base)}]({HUB}{base})." if base else ""
    return _with_header(values, f"# {escaped(name or 'A model')}{origin}")
