"""An adapter that was given in place of a model: the command that was meant."""

from pathlib import Path

import oslex

from ..checkpoint import Checkpoint
from ..errors import UnsupportedError
from ..formats import adapter_files, hub
from ..formats.cards import HUB_NAME


def base_location(stored: Checkpoint) -> str | None:
    """Of the model that an adapter names as its base."""
    name = adapter_files.base_name(stored)
    if name is None:
        return None
    revision = stored.metadata.get(adapter_files.CONFIG, {}).get("revision")
    if HUB_NAME.fullmatch(name) and not Path(name).exists():
        return hub.PREFIX + name + (f"@{revision}" if revision else "")
    return f"./{name}" if name.startswith("-") else name


def refuse_alone(stored: Checkpoint, out: Path | None = None) -> None:
    """`out` is where a conversion was to go. Without it, the adapter was to be run."""
    if adapter_files.is_adapter(stored):
        file = stored.files[0]
        base = base_location(stored) or "BASE"
        adapter = str(file.parent if adapter_files.weights_in(file.parent) == file else file)
        merging = oslex.join(
            [
                "ggmlkit",
                *(["convert", base, str(out)] if out else ["eval", base]),
                "--lora",
                adapter,
            ]
        )
        exporting = oslex.join(["ggmlkit", "convert", adapter, str(out), "--base", base])
        if out:
            remedy = f"To merge them: `{merging}`. For llama.cpp's adapter: `{exporting}`"
        else:
            remedy = f"Run `{merging}`"
        raise UnsupportedError(
            f"{stored.name} is a LoRA adapter, which needs its base model. {remedy}."
        )
    if not stored.canonical and adapter_files.has_lora_tensors(stored):
        raise UnsupportedError(
            f"{stored.name} holds unmerged LoRA matrices, and no {adapter_files.CONFIG} gives "
            "their scale. Put that file beside an adapter, or save the model from PEFT with "
            "save_pretrained, and give the result to --lora."
        )
