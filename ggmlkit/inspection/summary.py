"""A model in plain words and figures."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ..architectures import canonical_if_sound, family_of, is_quantised_folder, runs
from ..arguments import checked
from ..errors import UsageError
from ..formats import hub
from ..host import Progress
from ..loading import Location, as_checkpoint
from ..registry import Checkpoint, Tensor, Vocabulary
from .hashing import digests
from .memory import memory_needed
from .metadata import entries
from .statistics import statistics

_TOKENIZERS = {
    "sentencepiece": "SentencePiece",
    "bpe": "byte-level BPE",
    "characters": "character-level BPE",
    "ranks": "tiktoken",
    "other": "token list",
}


def _programs(ours: Checkpoint) -> list[str]:
    if not (ours.architecture and ours.tensors):
        return []
    holds_any = ours.format in ("gguf", "hf")
    doubt = ", if it knows this architecture" if holds_any and not family_of(ours) else ""
    return ["ggmlkit"] * runs(ours) + [program + doubt for program in ours.programs]


def _active_parameters(ours: Checkpoint) -> int | None:
    """Where one token passes through fewer than all, as in a mixture of experts."""
    family = family_of(ours)
    if family is None:
        return None
    config = family.of(ours)
    active = round(sum(tensor.size * config.share_in_use(name) for name, tensor in ours.tensors.items()))
    return active if active < sum(tensor.size for tensor in ours.tensors.values()) else None


def _tokenizer(vocabulary: Vocabulary, checkpoint: Checkpoint) -> dict[str, Any]:
    # Gemma 4's model is none of those that have a name in a GGUF's own terms.
    is_unnamed = checkpoint.format == "gguf" and not checkpoint.canonical and vocabulary.scores and vocabulary.merges
    return {
        "kind": _TOKENIZERS["other" if is_unnamed else vocabulary.kind],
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
    """What `ggmlkit inspect --json` prints. Only `stats` and `hash` read the weights, or download them."""
    if context is not None and not memory:
        raise UsageError("a context is only for the estimate of memory. Add --memory.")
    if isinstance(model, Checkpoint) or stats or hash:
        checkpoint = as_checkpoint(model, for_keys=metadata)
    else:
        with hub.headers_only(model) as located:
            found = inspect(
                as_checkpoint(located.path, for_keys=metadata), metadata=metadata, memory=memory, context=context
            )
            return with_names(found, located.renamed)
    ours = canonical_if_sound(checkpoint)
    report = _summary(checkpoint, ours, stats)
    if metadata:
        report["metadata"] = {key: entry.value for key, entry in entries(checkpoint).items()}
    if hash:
        report["sha256"], each = digests(checkpoint, progress)
        report["tensors"] = [entry | {"sha256": each[entry["name"]]} for entry in report["tensors"]]
    if memory:
        report["memory"], assumptions = memory_needed(ours, context)
        report["notes"] += assumptions
    return report


def with_names(report: dict[str, Any], renamed: Callable[[str], str]) -> dict[str, Any]:
    tokenizer = report["tokenizer"] and report["tokenizer"] | {"source": renamed(report["tokenizer"]["source"])}
    return report | {key: list(map(renamed, report[key])) for key in ("files", "notes")} | {"tokenizer": tokenizer}


def _summary(checkpoint: Checkpoint, ours: Checkpoint, stats: bool) -> dict[str, Any]:
    tensors = [describe_tensor(*item) | (statistics(item[1]) if stats else {}) for item in checkpoint.tensors.items()]
    counted = ours if is_quantised_folder(checkpoint) else checkpoint  # whose own tensors are packed codes and scales
    parameters = sum(tensor.size for tensor in counted.tensors.values())
    size = sum(entry["bytes"] for entry in tensors)
    unsupported = [f"this is not plain {ours.architecture}: {cause}." for cause in ours.unsupported]
    return {
        "format": checkpoint.format,
        "description": checkpoint.description,
        "files": [str(path) for path in dict.fromkeys(checkpoint.files)],
        "architecture": checkpoint.architecture,
        "config": dict(checkpoint.config),
        "parameters": parameters,
        "active_parameters": _active_parameters(ours) or parameters,
        "bytes": size,
        "bits_per_weight": 8 * size / parameters if parameters else None,
        "types": dict(Counter(entry["type"] for entry in tensors).most_common()),
        "tokenizer": _tokenizer(checkpoint.vocabulary, checkpoint) if checkpoint.vocabulary else None,
        "runs_with": _programs(ours),
        "notes": [*unsupported, *ours.notes],
        "tensors": tensors,
    }
