"""Folders as mlx-lm saves them: it renames, stacks, turns and shifts some tensors."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from support import FAMILIES, family_logit_error, like, written

import ggmlkit

# Keys of the published configs that mlx-lm needs, and transformers no longer saves.
AS_PUBLISHED = {
    "qwen3-next": {"full_attention_interval": 2, "partial_rotary_factor": 0.5},
    "deepseek-v2": {},
    "deepseek-v3": {},
    "glm4-moe-lite": {},
    "glm4-moe": {"partial_rotary_factor": 0.5},
    "lfm2": {"block_dim": 32, "block_ff_dim": 32},
    "lfm2-moe": {},
    "nemotron-h": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3},
    "nemotron-h-moe": {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3},
    "granite-moe": {},
    "granite-hybrid": {"layer_types": ["mamba", "attention"]},
    "olmo3": {},
    "olmoe": {},
    "llama4": {},
    "muse-glimmer": {},
    "minimax-m2": {"shared_intermediate_size": 0},
    "mistral4": {"tie_word_embeddings": True},
    "qwen3-vl-moe": {"num_experts": 2, "norm_topk_prob": True, "tie_word_embeddings": False},
    "glm4": {"partial_rotary_factor": 0.5},
    "seed-oss": {},
    "ernie4.5": {},
    "hunyuan": {},
    "exaone4": {"head_dim": 16},
    "cohere2": {"head_dim": 16},
    "gemma": {},
    "qwen3.5": {"full_attention_interval": 2},
    "qwen3-moe": {"num_experts": 3, "head_dim": 16},
    "mixtral": {},
}


def with_older_rope_keys(config):
    rope = config.get("rope_parameters", {})
    rope = rope.get("full_attention", rope)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    is_scaled = rope.get("rope_type", "default") != "default"
    if "text_config" in config:
        return config | {"text_config": with_older_rope_keys(config["text_config"])}
    if not rope:
        return config
    older = scaling | {"type": rope["rope_type"]} if is_scaled else None
    return config | {"rope_theta": rope["rope_theta"], "rope_scaling": older}


def as_in_mlx_vlm(name):
    return "language_model." + name.replace("language_model.", "")


@pytest.mark.parametrize("sample", AS_PUBLISHED)
def test_what_it_saves_computes_transformers_logits(sample, tmp_path, out):
    folder = shutil.copytree(FAMILIES / sample, tmp_path / "source")
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(AS_PUBLISHED[sample])
    tensors = mx.load(str(FAMILIES / sample / "model.safetensors"))
    if sample == "llama4":  # which it knows only with a tower
        config = {"model_type": "llama4", "text_config": config}
        tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    if sample == "qwen3-vl-moe":
        tensors = {
            as_in_mlx_vlm(name): tensor.swapaxes(1, 2) if ".experts." in name else tensor
            for name, tensor in tensors.items()
        }
    tensors = {
        name: tensor.astype(mx.float32) for name, tensor in tensors.items() if "vis" not in name
    }
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(with_older_rope_keys(config)))
    model, config = load_model(folder)
    out.mkdir()
    save_model(out, model)
    save_config(config, out / "config.json")
    assert family_logit_error(out, sample) < 1e-4


def test_its_nvfp4_keeps_its_codes(tmp_path, out):
    sizes = {"embedding_length": 64, "feed_forward_length": 128}
    folder = written(like("qwen3", **sizes, head_size=32), tmp_path / "source", "hf")
    model, config = quantize_model(*load_model(folder), 16, 4, mode="nvfp4")
    save_model(folder, model)
    save_config(config, folder / "config.json")
    ours = ggmlkit.load(written(folder, out, "gguf")).tensors["blk.0.ffn_down.weight"]
    matrix = model.layers[0].mlp.down_proj
    theirs = mx.dequantize(matrix.weight, matrix.scales, mode="nvfp4", dtype=mx.float32)
    assert ours.type == "nvfp4"
    assert np.array_equal(ours.numpy(), theirs)
