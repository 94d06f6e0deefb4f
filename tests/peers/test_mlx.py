"""Folders as mlx-lm saves them: it renames, stacks, turns and shifts some tensors."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from published import edit_tensors, publish
from support import FAMILIES, copied, family_logit_error, like, logits_of, written

import ggmlkit

SAMPLES = [
    "qwen3-next", "deepseek-v2", "deepseek-v3", "glm4-moe-lite", "glm4-moe", "lfm2", "lfm2-moe",
    "nemotron-h", "nemotron-h-moe", "granite-moe", "granite-hybrid", "olmo3", "olmoe", "llama4",
    "muse-glimmer", "minimax-m2", "mistral4", "qwen3-vl-moe", "glm4", "seed-oss", "ernie4.5",
    "hunyuan", "exaone4", "cohere2", "gemma", "qwen3.5", "qwen3.5-moe", "qwen3-moe", "mixtral",
    "gpt2", "gemma4", "gemma4-moe",
]  # fmt: skip


def as_it_takes_them(sample, tensors):
    """It knows some families only with a tower, and names them as mlx-vlm does."""
    if sample == "qwen3-vl-moe":
        tensors = {
            name.replace("language_model.", ""): each.swapaxes(1, 2)
            if ".experts." in name
            else each
            for name, each in tensors.items()
        }
    prefix = "language_model." if sample in ("llama4", "qwen3-vl-moe") else ""
    return {
        prefix + name: each.astype(mx.float32)
        for name, each in tensors.items()
        if "vis" not in name
    }


def saved_by_it(folder, out):
    model, config = load_model(folder)
    out.mkdir()
    save_model(out, model)
    save_config(config, out / "config.json")
    return out


@pytest.mark.parametrize("sample", SAMPLES)
def test_what_it_saves_computes_transformers_logits(sample, tmp_path, out):
    folder = publish(sample, copied(FAMILIES / sample, tmp_path))
    edit_tensors(folder, lambda tensors: as_it_takes_them(sample, tensors))
    if sample == "llama4":
        text = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({"model_type": sample, "text_config": text}))
    assert family_logit_error(saved_by_it(folder, out), sample) < 1e-4


def test_its_gpt_oss_keeps_its_codes(tmp_path, out):
    source = written(FAMILIES / "gpt-oss", tmp_path / "source", "hf", outtype="mxfp4_moe")
    wanted = logits_of(source, count=20, size=48)
    theirs = ggmlkit.load(saved_by_it(publish("gpt-oss", source), out))
    assert theirs.tensors["blk.0.ffn_up_exps.weight"].type == "mxfp4"
    np.testing.assert_allclose(logits_of(theirs, count=20, size=48), wanted, atol=1e-4)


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
