"""A model in plain words and figures."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..arguments import checked
from ..checkpoint import Checkpoint, Tensor, Vocabulary
from ..errors import UsageError
from ..formats import hub
from ..formats.adapter_files import is_adapter
from ..host import Progress
from ..loading import Location, as_checkpoint
from ..translation import canonical_if_sound, family_of, is_quantised_folder, runs
from ..translation.mmproj import is_mmproj
from .hashing import digests
from .loadability import refusal
from .memory import memory_needed
from .metadata import entries
from .statistics import statistics
from .vision import described

_TOKENIZERS = {
    "sentencepiece": "SentencePiece",
    "bpe": "byte-level BPE",
    "characters": "character-level BPE",
    "ranks": "tiktoken",
    "wordpiece": "WordPiece",
    "unigram": "Unigram",
    "other": "token list",
}


def _programs(model: Checkpoint, *, is_refused: bool) -> list[str]:
    if not (model.architecture and model.tensors):
        return []
    programs = [each for each in model.programs if not (is_refused and each == "llama.cpp")]
    if is_adapter(model):
        programs = [f"{program}, beside its base model" for program in programs]
    elif model.format in ("gguf", "hf") and not family_of(model):
        programs = [f"{program}, if it knows this architecture" for program in programs]
    return ["ggmlkit", *programs] if runs(model) else programs


def _notes(model: Checkpoint, refused: str | None) -> list[str]:
    notes = [f"this is not plain {model.architecture}: {cause}." for cause in model.unsupported]
    if refused:
        notes.append(f"llama.cpp does not load it: {refused}. --verify says how to mend it.")
    if model.metadata.get("general.type") == "imatrix":
        notes.append("this is an importance matrix, and no model. Give it to convert's --imatrix.")
    return [*notes, *model.notes]


def _idle_parameters(model: Checkpoint) -> int:
    """Those that one token does not pass through, as in a mixture of experts."""
    family = family_of(model)
    if family is None:
        return 0
    table = family.of(model).table
    return round(
        sum(tensor.size * (1 - table[name].share) for name, tensor in model.tensors.items())
    )


def _tokenizer(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "kind": _TOKENIZERS[vocabulary.kind],
        "size": len(vocabulary),
        "source": vocabulary.origin,
        "bos": vocabulary.bos,
        "eos": vocabulary.eos,
        "stop_ids": sorted(vocabulary.stop_ids),
        "add_bos": vocabulary.add_bos,
        "chat_template": vocabulary.chat_template,
    }


def describe_tensor(name: str, tensor: Tensor) -> dict[str, Any]:
    return {
        "name": name,
        "source_name": tensor.source_name,
        "shape": list(tensor.shape),
        "type": tensor.type,
        "layout": tensor.storage.variant or None,
        "bytes": tensor.file_bytes or tensor.nbytes,
    }


@checked
def inspect(
    model: Location | Checkpoint,
    *,
    stats: bool = False,
    metadata: bool = False,
    hash: bool = False,
    memory: bool = False,
    context: int | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """What `ggmlkit inspect --json` prints.

    Only `stats` and `hash` read the weights, or download them.
    """
    if context is not None and not memory:
        raise UsageError("a context is only for the estimate of memory. Add --memory.")
    if isinstance(model, Checkpoint) or stats or hash:
        checkpoint = as_checkpoint(model, for_keys=metadata)
    else:
        with hub.headers_only(model) as located:
            found = inspect(
                as_checkpoint(located.path, for_keys=metadata),
                metadata=metadata,
                memory=memory,
                context=context,
            )
            return with_names(found, located.renamed)
    ours = canonical_if_sound(checkpoint)
    report = _summary(checkpoint, ours, stats)
    if metadata:
        report["metadata"] = {key: entry.value for key, entry in entries(checkpoint).items()}
    if hash:
        report["sha256"], each = digests(checkpoint, progress)
        for entry in report["tensors"]:
            entry["sha256"] = each[entry["name"]]
    vision, notes = described(ours)
    report["notes"] += notes
    if vision:
        report["vision"] = vision
    if vision and is_mmproj(ours):
        report["runs_with"] = [f"{name}, beside its model" for name in ("ggmlkit", "llama.cpp")]
    if memory:
        report["memory"], assumptions = memory_needed(
            ours, context, vision["bytes"] if vision else 0
        )
        report["notes"] += assumptions
    return report


def with_names(report: dict[str, Any], renamed: Callable[[str], str]) -> dict[str, Any]:
    tokenizer = report["tokenizer"] and report["tokenizer"] | {
        "source": renamed(report["tokenizer"]["source"])
    }
    return (
        report
        | {key: list(map(renamed, report[key])) for key in ("files", "notes")}
        | {"tokenizer": tokenizer}
    )


def _summary(checkpoint: Checkpoint, ours: Checkpoint, stats: bool) -> dict[str, Any]:
    tensors = []
    for name, tensor in checkpoint.tensors.items():
        tensors.append(describe_tensor(name, tensor) | (statistics(tensor) if stats else {}))
    # A quantised folder's own tensors are packed codes and scales.
    counted = ours if is_quantised_folder(checkpoint) else checkpoint
    parameters = sum(tensor.size for tensor in counted.tensors.values())
    size = sum(entry["bytes"] for entry in tensors)
    refused = refusal(checkpoint.stored, ours) if checkpoint.stored else None
    return {
        "format": checkpoint.format,
        "description": checkpoint.description,
        "files": [str(path) for path in dict.fromkeys(checkpoint.files)],
        "architecture": checkpoint.architecture,
        "config": dict(checkpoint.config),
        "parameters": parameters,
        "active_parameters": parameters - _idle_parameters(ours),
        "bytes": size,
        "bits_per_weight": 8 * size / parameters if parameters else None,
        "types": dict(Counter(entry["type"] for entry in tensors).most_common()),
        "tokenizer": _tokenizer(checkpoint.vocabulary) if checkpoint.vocabulary else None,
        "runs_with": _programs(ours, is_refused=bool(refused)),
        "notes": _notes(ours, refused),
        "tensors": tensors,
    }
