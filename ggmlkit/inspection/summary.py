"""A model in plain words and figures."""

from collections import Counter
from typing import Any

from ..loading import Location, as_checkpoint
from ..registry import Checkpoint, Tensor, Vocabulary
from ..schemas import runs
from .statistics import statistics

_OLD = "llama.cpp of {}, not today's"
_PROGRAMS = {
    ("gguf", "nanochat"): [],
    ("ggml", "whisper"): ["whisper.cpp"],
    ("ggml", "llama"): [_OLD.format("March 2023")],
    ("ggmf", "llama"): [_OLD.format("late March 2023")],
    ("ggjt1", "llama"): [_OLD.format("30 March to 12 May 2023")],
    ("ggjt2", "llama"): [_OLD.format("12 to 19 May 2023")],
    ("ggjt3", "llama"): [_OLD.format("19 May to 21 August 2023")],
    **{("ggml", name): [f"ggml's {name} example of 2023"] for name in ("gpt2", "gptj", "gptneox", "mpt", "replit")},
    ("llama2c-v0", "llama"): ["llama2.c's run.c"],
    ("llama2c-v2", "llama"): ["llama2.c's runq.c"],
    ("torch", "llama"): ["Meta's or llama2.c's PyTorch code"],
    ("torch", "nanochat"): ["nanochat"],
    ("torch", "whisper"): ["OpenAI's whisper"],
}
_FOR_ANY_ARCHITECTURE = {"gguf": "llama.cpp", "hf": "transformers"}
_TOKENIZERS = {"sentencepiece": "SentencePiece", "bpe": "byte-level BPE", "ranks": "tiktoken", "other": "token list"}


def _programs(checkpoint: Checkpoint) -> list[str]:
    architecture, ours = checkpoint.architecture, runs(checkpoint)
    if not (architecture and checkpoint.tensors):
        return []
    general = _FOR_ANY_ARCHITECTURE.get(checkpoint.format)
    others = (
        [general + ("" if ours or architecture == "whisper" else ", if it knows this architecture")] if general else []
    )
    others = _PROGRAMS.get((checkpoint.format, architecture), others)
    if checkpoint.description == "GGUF version 1":
        others = [_OLD.format("August to October 2023")]
    if (group := checkpoint.metadata.get("group_size")) and ours and checkpoint.config["feed_forward_length"] % group:
        others = []
    return ["ggmlkit"] * ours + others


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


def inspect(model: Location | Checkpoint, *, stats: bool = False) -> dict[str, Any]:
    """What `ggmlkit inspect --json` prints. Only `stats` reads the weights."""
    checkpoint = as_checkpoint(model)
    tensors = [describe_tensor(*item) | (statistics(item[1]) if stats else {}) for item in checkpoint.tensors.items()]
    parameters = sum(tensor.size for tensor in checkpoint.tensors.values())
    size = sum(entry["bytes"] for entry in tensors)
    obstacles = [f"this is not plain {checkpoint.architecture}: {obstacle}." for obstacle in checkpoint.obstacles]
    return {
        "format": checkpoint.format,
        "description": checkpoint.description,
        "files": [str(path) for path in dict.fromkeys(checkpoint.files)],
        "architecture": checkpoint.architecture,
        "config": dict(checkpoint.config),
        "parameters": parameters,
        "bytes": size,
        "bits_per_weight": 8 * size / parameters if parameters else None,
        "types": dict(Counter(entry["type"] for entry in tensors).most_common()),
        "tokenizer": _tokenizer(checkpoint.vocabulary) if checkpoint.vocabulary else None,
        "runs_with": _programs(checkpoint),
        "notes": [*obstacles, *checkpoint.notes],
        "tensors": tensors,
    }
