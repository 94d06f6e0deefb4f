"""Knowing an adapter from a model. Like any other file, one is listed under its own names."""

from dataclasses import replace
from pathlib import Path

from ..checkpoint import Checkpoint
from .reading.documents import Document

CONFIG = "adapter_config.json"
# PEFT's two, and mlx-lm's.
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
BESIDE = (
    "a LoRA adapter lies beside these weights, and is not applied. "
    "To merge it, give the folder to --lora too."
)
_MARKS = (".lora_A", ".lora_B", ".lora_a", ".lora_b", ".lora_embedding_", ".loraA", ".loraB")


class Identity(str):
    """The note that a file is an adapter. It does not hold for the model that it is merged into."""


NOTE = Identity(
    "this is a LoRA adapter: it holds changes to another model, and is not a model itself."
)


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)


def is_adapter(stored: Checkpoint) -> bool:
    return (
        CONFIG in stored.metadata
        or stored.format == "ggla"
        or stored.metadata.get("general.type") == "adapter"
    )


def has_lora_tensors(stored: Checkpoint) -> bool:
    return any(mark in name for name in stored.tensors for mark in _MARKS)


def base_name(stored: Checkpoint) -> str | None:
    """The model that it was trained on, as its own files call that."""
    config = Document(stored.metadata.get(CONFIG, {}), CONFIG)
    link = str(stored.metadata.get("general.base_model.0.repo_url", "")).partition(
        "huggingface.co/"
    )[2]
    return config.get("base_model_name_or_path", "") or config.get("model", "") or link or None


def with_config(state: Checkpoint) -> Checkpoint:
    """A state dict with the adapter's config beside it, if it is that adapter's."""
    weights = state.files[0]
    path = weights.with_name(CONFIG)
    if not (path.exists() and (weights.name in WEIGHTS or has_lora_tensors(state))):
        return state
    config = Document.read(path)
    found = replace(
        state, files=(*state.files, path), metadata={**state.metadata, CONFIG: config.values}
    )
    method = config.get("peft_type", "LORA")
    base = base_name(found)
    note: str = NOTE
    if method != "LORA":
        note = f"this is an adapter of PEFT's method {method:.40}, and not a model itself."
    return found.noting(Identity(f"{note} Its base is {base:.200}." if base else note))
