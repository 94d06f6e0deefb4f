"""A GGUF as Ollama writes it: its own spellings, and the towers in the language model's file."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..errors import listing
from ..formats import gguf
from ..formats.gguf.container import plain

_ARCHITECTURES = {
    "gptoss": "gpt-oss",
    "qwen25vl": "qwen2vl",
    "olmo3": "olmo2",
    "glm4moelite": "deepseek2",
}
_TOWER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.", "vision_tower.", "mtp.")
_IDLE_KEYS = re.compile(
    r"(vision|audio|mm)\..*|(image|video|vision_\w+)_token_(id|index)|spatial_merge_size"
    r"|mrope_sections|rope\.mrope_interleaved|rope\.mrope_section|attention\.head_dim"
)
# Where it finds no value in a config, it writes 0.
_NEVER_ZERO = re.compile(
    r"context_length|expert_gating_func"
    r"|rope\.(.*freq_base.*|scaling\.(type|.*(factor|beta|length).*))"
)
SECTIONS = "rope.dimension_sections"
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.scaling_beta": "attention.temperature_scale",
}
# Keys to which it gives another meaning than llama.cpp does, by its name for the architecture.
_REINTERPRETED = {
    "olmo3": {"rope.scaling.attn_factor": "rope.scaling.yarn_attn_factor"},
    "glm4moelite": {
        "attention.key_length": "attention.key_length_mla",
        "attention.key_length_mla": "attention.key_length",
        "attention.value_length": "attention.value_length_mla",
        "attention.value_length_mla": "attention.value_length",
    },
}
_DELTA_NETS = ("qwen35", "qwen35moe", "qwen3next")
_TENSORS = {
    "gpt-oss": {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
    "gemma4": {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"},
    **{name: {r"\.ssm_dt$": ".ssm_dt.bias"} for name in _DELTA_NETS},
}
# Its own code knows these, so its files need not say them.
_PRETOKENIZERS = {"gpt-oss": "gpt-4o", "mistral3": "tekken"}
_GEMMA3_SCALED_CONTEXT = 131072


class Upstream(NamedTuple):
    stored: Checkpoint  # as llama.cpp's converter would have written the language model
    causes: list[str]  # for which llama.cpp does not load the file as it is
    towers: list[str]  # the tensors that were left out


def architecture_of(stored: Checkpoint) -> str:
    """As llama.cpp calls it."""
    name = stored.architecture or ""
    if name == "qwen35moe" and "blk.0.ssm_ba.weight" in stored.tensors:
        return "qwen3next"
    return _ARCHITECTURES.get(name, name)


def _tensors(stored: Checkpoint, architecture: str) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in stored.tensors.items():
        if not name.startswith(_TOWER_TENSORS):
            for pattern, usual in _TENSORS.get(architecture, {}).items():
                name = re.sub(pattern, usual, name)
            tensors[name] = tensor
    return tensors


def _is_unset(key: str, value: Any) -> bool:
    return bool(_NEVER_ZERO.fullmatch(key)) and plain(value) in (0, "")


def _usual_keys(theirs: dict[str, Any], architecture: str) -> dict[str, Any]:
    keys = {
        _KEYS.get(key, key): value for key, value in theirs.items() if not _IDLE_KEYS.fullmatch(key)
    }
    keys = {key: value for key, value in keys.items() if not _is_unset(key, value)}
    if plain(keys.get("rope.scaling.mscale")) == 1:  # which is what its absence means
        del keys["rope.scaling.mscale"]
    sections = theirs.get(SECTIONS, theirs.get("mrope_sections", theirs.get("rope.mrope_section")))
    if isinstance(sections, np.ndarray) and len(sections) == 3:
        keys[SECTIONS] = np.append(sections, 0).astype(np.int32)
    kv_heads = keys.get("attention.head_count_kv")
    if architecture in _DELTA_NETS and isinstance(kv_heads, np.ndarray) and kv_heads.size:
        keys["attention.head_count_kv"] = np.uint32(kv_heads.max())  # recurrent layers have 0
        keys.setdefault("attention.recurrent_layers", kv_heads == 0)
    return keys


def _implied_keys(keys: dict[str, Any], architecture: str, stored: Checkpoint) -> dict[str, Any]:
    implied: dict[str, Any] = {}
    if architecture == "gpt-oss":
        implied["rope.scaling.type"] = "yarn"
        implied["expert_feed_forward_length"] = keys.get("feed_forward_length")
    if architecture == "gemma3":
        implied["attention.layer_norm_rms_epsilon"] = np.float32(1e-6)
        implied["rope.freq_base"] = np.float32(1e6)
    if architecture == "gemma3" and plain(keys.get("context_length")) == _GEMMA3_SCALED_CONTEXT:
        implied |= {"rope.scaling.type": "linear", "rope.scaling.factor": np.float32(8)}
    taps = stored.metadata.get(f"{architecture}.vision.deepstack_visual_indexes")
    if isinstance(taps, np.ndarray):
        implied["n_deepstack_layers"] = np.uint32(len(taps))
    return {key: value for key, value in implied.items() if key not in keys and value is not None}


def _tokenizer_keys(stored: Checkpoint, architecture: str) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if architecture in _PRETOKENIZERS and stored.metadata.get("tokenizer.ggml.pre") == "default":
        keys["tokenizer.ggml.pre"] = _PRETOKENIZERS[architecture]
    if architecture == "gemma4" and "tokenizer.ggml.merges" in stored.metadata:
        keys["tokenizer.ggml.model"] = "gemma4"
    return keys


def as_upstream(stored: Checkpoint) -> Upstream:
    """Any other GGUF loses only the keys of towers that it does not have."""
    architecture = architecture_of(stored)
    prefix = f"{stored.architecture}."
    theirs = {
        key.removeprefix(prefix): value
        for key, value in stored.metadata.items()
        if key.startswith(prefix)
    }
    meant = _REINTERPRETED.get(stored.architecture or "", {})
    theirs = {meant.get(key, key): value for key, value in theirs.items()}
    keys = _usual_keys(theirs, architecture)
    tensors = _tensors(stored, architecture)
    towers = [name for name in stored.tensors if name.startswith(_TOWER_TENSORS)]

    causes = []
    if architecture != stored.architecture:
        causes.append(f"its architecture is spelt {stored.architecture}")
    if towers:
        causes.append(f"it also holds {len(towers):,} tensors of other parts, such as {towers[0]}")
    if tensors.keys() - stored.tensors.keys():
        causes.append(
            f"it has other names for {listing(sorted(tensors.keys() - stored.tensors.keys()), 2)}"
        )
    respelt = [prefix + key for key, value in keys.items() if theirs.get(key) is not value]
    unset = [prefix + key for key, value in theirs.items() if _is_unset(_KEYS.get(key, key), value)]
    if unset:
        causes.append(f"it has 0 for {listing(unset)}")
    if respelt:
        causes.append(f"it has {listing(respelt)} in another form")
    if not causes and len(keys) == len(theirs):
        return Upstream(stored, [], [])

    metadata = {key: value for key, value in stored.metadata.items() if not key.startswith(prefix)}
    if causes:
        keys |= _implied_keys(keys, architecture, stored)
        metadata |= _tokenizer_keys(stored, architecture)
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata[gguf.ARCHITECTURE] = architecture
    usual = gguf.describe(metadata, tensors, stored.files)
    changes = {
        name: getattr(usual, name) for name in ("architecture", "config", "metadata", "tensors")
    }
    if causes and stored.vocabulary and stored.vocabulary.origin == "the file":
        changes["vocabulary"] = usual.vocabulary
    return Upstream(replace(stored, **changes), causes, towers)
