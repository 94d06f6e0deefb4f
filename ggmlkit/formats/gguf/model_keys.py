"""A model's config as GGUF keys, which stand under the name of its architecture."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...registry import Checkpoint, assumed
from ...schemas import Llama, Nanochat
from ..llama_names import EMBEDDING
from ..reading.documents import Document
from ..state_dicts import dimension

NANOCHAT_VERSION = 1
_KEYS = {
    "layer_count": "block_count",
    "head_count": "attention.head_count",
    "kv_head_count": "attention.head_count_kv",
    "head_size": "attention.key_length",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_base": "rope.freq_base",
    "sliding_window": "attention.sliding_window",
}
_SAMPLING = {
    "temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "repeat_penalty": "penalty_repeat",
}  # fmt: skip


def read_model(plain: Checkpoint, keys: Document) -> Checkpoint:
    """The checkpoint with its config filled in. For an unknown architecture that is its keys as they are."""
    prefix, ours = f"{plain.architecture}.", {key: name for name, key in _KEYS.items()}
    own = Document({k.removeprefix(prefix): v for k, v in keys.values.items() if k.startswith(prefix)}, keys.origin)
    stated = {name: keys.maybe(f"general.sampling.{key}", float) for name, key in _SAMPLING.items()}
    plain = replace(
        plain,
        config={ours.get(key, key): value for key, value in own.scalars().items()},
        sampling={name: value for name, value in stated.items() if value is not None},
    )
    reader = {"llama": _read_llama, "nanochat": _read_nanochat}.get(plain.architecture or "")
    return reader(plain, own) if reader and plain.tensors else plain


def _read_llama(plain: Checkpoint, keys: Document) -> Checkpoint:
    if any(isinstance(keys.values.get(key), list) for key in ("feed_forward_length", *_KEYS.values())):
        return replace(plain, obstacles=("its layers differ in size",))
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    unstored = {"norm_eps": 1e-5, "rope_base": 10000.0, "context_length": 2048}
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0.0))
    scaling = keys.get("rope.scaling.type", "linear")
    linear = scaling == "linear" and factor not in (0, 1)
    llama = Llama(
        **{name: keys.get(_KEYS.get(name, name), value) for name, value in unstored.items()},  # type: ignore[arg-type]
        vocab_size=dimension(plain.tensors, EMBEDDING, 0, plain.name),
        embedding_length=width,
        feed_forward_length=keys.size("feed_forward_length"),
        layer_count=keys.size("block_count"),
        head_count=heads,
        kv_head_count=keys.size("attention.head_count_kv", heads),
        head_size=keys.size("attention.key_length", width // heads),
        sliding_window=keys.get("attention.sliding_window", 0) or None,
        rope_scaling="linear" if linear else None,
        rope_factor=factor if linear else 1.0,
    )
    obstacles = []
    if scaling not in ("none", "linear"):
        obstacles.append(f"its rope scaling is of the kind {scaling}, which ggmlkit does not compute")
    if keys.get("rope.dimension_count", llama.head_size) != llama.head_size:
        obstacles.append("it rotates only a part of each head")
    if keys.get("attention.value_length", llama.head_size) != llama.head_size:
        obstacles.append("its keys and values differ in size")
    if keys.get("rope.scaling.attn_factor", 1.0) != 1 or not keys.get("attention.causal", True):
        obstacles.append("its attention is scaled or not causal")
    notes = [assumed(n, v, "the file has no key for it") for n, v in unstored.items() if _KEYS.get(n, n) not in keys]
    return replace(plain, config=llama.as_config(), obstacles=tuple(obstacles)).noting(*notes)


def _read_nanochat(plain: Checkpoint, keys: Document) -> Checkpoint:
    if "format_version" not in keys:
        return replace(plain, obstacles=("another program wrote it, and its constants may mean other things",))
    if keys.need("format_version", int) > NANOCHAT_VERSION:
        raise UnsupportedError(f"{plain.name} was written by a newer ggmlkit. Upgrade to read it.")
    values: dict[str, Any] = {
        spec.name: keys.need(_KEYS.get(spec.name, spec.name), spec.type)  # type: ignore[arg-type]
        for spec in fields(Nanochat)
    }
    return replace(plain, config=Nanochat(**values).as_config())


def model_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys that say what the config and the sampling defaults say, in Python's types."""
    config: Mapping[str, Any] = checkpoint.config
    extra: dict[str, Any] = {}
    if checkpoint.architecture == "nanochat":
        extra = {"format_version": NANOCHAT_VERSION}
    elif checkpoint.architecture == "llama" and "head_size" in config:
        extra = dict.fromkeys(("attention.value_length", "rope.dimension_count"), config["head_size"])
        if config.get("rope_scaling") == "linear":
            extra |= {"rope.scaling.type": "linear", "rope.scaling.factor": config["rope_factor"]}
        config = {name: value for name, value in config.items() if name == "rope_base" or not name.startswith("rope_")}
    own = {_KEYS.get(name, name): value for name, value in config.items() if value is not None} | extra
    return {
        "general.architecture": checkpoint.architecture or "llama",
        **{f"{checkpoint.architecture}.{key}": value for key, value in own.items()},
        **{
            f"general.sampling.{_SAMPLING[name]}": np.int32(value) if name == "top_k" else float(value)
            for name, value in checkpoint.sampling.items()
        },
    }
