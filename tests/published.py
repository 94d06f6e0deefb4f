"""Samples in the form that their makers publish, which other tools expect.

transformers no longer saves some of those keys and tensors so.
"""

import json

import mlx.core as mx

KEYS = {
    "qwen3-next": {"full_attention_interval": 2, "partial_rotary_factor": 0.5},
    "glm4-moe": {"partial_rotary_factor": 0.5},
    "glm4-moe-lite": {"first_k_dense_replace": 1},
    "lfm2": {"block_dim": 32, "block_ff_dim": 32},
    "nemotron-h": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3},
    "nemotron-h-moe": {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3},
    "granite-hybrid": {"layer_types": ["mamba", "attention"]},
    "minimax-m2": {"shared_intermediate_size": 0},
    "mistral4": {"tie_word_embeddings": True},
    "qwen3-vl-moe": {"num_experts": 2, "norm_topk_prob": True, "tie_word_embeddings": False},
    "glm4": {"partial_rotary_factor": 0.5},
    "exaone4": {"head_dim": 16},
    "cohere2": {"head_dim": 16},
    "qwen3.5": {"full_attention_interval": 2},
    "qwen3.5-moe": {"full_attention_interval": 2, "model_type": "qwen3_5_moe"},
    "qwen3-moe": {"num_experts": 3, "head_dim": 16},
    "gpt2": {"n_ctx": 128},
    "gpt-oss": {"experts_per_token": 2, "initial_context_length": 32},
    "gemma4": {"global_head_dim": 32},
    "gemma4-moe": {"global_head_dim": 32, "num_global_key_value_heads": 2},
}


def with_older_rope_keys(config):
    rope = config.get("rope_parameters", {})
    rope = rope.get("full_attention", rope)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    is_scaled = rope.get("rope_type", "default") != "default"
    if "text_config" in config:
        return config | {"text_config": with_older_rope_keys(config["text_config"])}
    if not rope or "global_head_dim" in config:
        return config
    older = scaling | {"type": rope["rope_type"]} if is_scaled else None
    return config | {"rope_theta": rope["rope_theta"], "rope_scaling": older}


def with_stacked_experts(tensors):
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for stem in {name.partition(".experts.")[0] for name in tensors.keys() - stacked.keys()}:
        count = sum(name.startswith(f"{stem}.experts.") for name in tensors) // 3
        gate, up, down = (
            mx.stack([tensors[f"{stem}.experts.{n}.{role}_proj.weight"] for n in range(count)])
            for role in ("gate", "up", "down")
        )
        stacked[f"{stem}.experts.gate_up_proj"] = mx.concatenate([gate, up], axis=1)
        stacked[f"{stem}.experts.down_proj"] = down
    return stacked


def published_tensors(sample, tensors):
    if sample == "gpt2":
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    if sample == "qwen3.5-moe":
        return with_stacked_experts(tensors)
    return tensors


def publish(sample, folder):
    """In place."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(KEYS.get(sample, {}))
    text.pop("per_layer_config", None)
    (folder / "config.json").write_text(json.dumps(with_older_rope_keys(config)))
    edit_tensors(folder, lambda tensors: published_tensors(sample, tensors))
    return folder


def edit_tensors(folder, change):
    path = str(folder / "model.safetensors")
    tensors = change(mx.load(path))
    mx.eval(tensors)  # before their file is replaced
    mx.save_safetensors(path, tensors, {"format": "pt"})
