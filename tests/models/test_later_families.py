"""What the samples are too short or too plain to show of hybrids, latent attention and streams."""

import inspect
import json
from dataclasses import replace

import numpy as np
import pytest
from support import (
    FAMILIES,
    as_stored,
    copied,
    edit_json,
    family_logit_error,
    like,
    rewrite_tensors,
    some_tokens,
    written,
)

import ggmlkit
from ggmlkit.inference.context import Context
from ggmlkit.models import families

LONG = {
    "qwen4-exp": {"indexer_budget": 96, "indexer_heads": 13},
    "llama4-chunked": {"sliding_window": 150},
    "inkling2": {"sliding_window": 150, "relative_extent": 290},
    "deepseek-v3": {"latent_size": 82},
    "granite-hybrid": {"state_head_size": 80},
}


def arrays(folder):
    return {name: tensor.numpy() for name, tensor in as_stored(folder).tensors.items()}


@pytest.mark.parametrize("sample", LONG)
def test_kernels_agree_with_numpy_over_several_parts_of_the_cache(sample):
    model = like(sample, context_length=1024, **LONG[sample])
    tokens = some_tokens(700, 48)
    wanted = ggmlkit.Model(model, "numpy").logits(tokens)
    context = Context(ggmlkit.Model(model, "jit", batch=64).runner)
    steps = [tokens[:600], tokens[600:610], *([token] for token in tokens[610:])]
    found = np.concatenate([context.feed_all(step) for step in steps])
    # A choice between blocks or experts may fall otherwise where they nearly tie.
    assert np.quantile(np.abs(found - wanted).max(axis=1), 0.99) < 2e-4


@pytest.mark.parametrize("backend", ["numpy", "jit"])
@pytest.mark.parametrize("heads", [2, 16])
def test_the_cache_of_latent_attention_holds_each_latent_once(backend, heads):
    model = like("deepseek-v3", head_count=heads)
    context = Context(ggmlkit.Model(model, backend).runner)
    context.feed([1, 2])
    values = model.config["latent_size"] + model.config["rotary_size"]
    assert context.cache.nbytes == 4 * values * model.config["layer_count"] * context.cache.capacity


@pytest.mark.parametrize("sample", ["deepseek-v3", "glm4-moe"])
def test_draft_layers_go_into_a_gguf_only_if_asked(sample, cli, tmp_path, out):
    folder = copied(FAMILIES / sample, tmp_path)
    tensors = arrays(folder)
    draft = {
        name.replace(".1.", ".2.", 1): each for name, each in tensors.items() if "layers.1." in name
    }
    shapes = {"eh_proj": (32, 64), "enorm": 32, "hnorm": 32, "embed_tokens": (48, 32)}
    draft |= {
        f"model.layers.2.{name}.weight": np.ones(shape, "f") for name, shape in shapes.items()
    }
    rewrite_tensors(folder, tensors | draft)
    assert "--set prediction_layers=1" in cli("convert", folder, out, "--to", "gguf").prose
    kept = out.with_name("kept.gguf")
    cli("convert", folder, kept, "--set", "prediction_layers=1")
    counts = [
        next(
            v
            for k, v in as_stored(each).metadata.items()
            if "block_count" in k and "dense" not in k
        )
        for each in (out, kept)
    ]
    assert counts == [2, 3]
    back = written(kept, out.with_name("back"), "hf")
    assert as_stored(back).tensors.keys() == (tensors | draft).keys()
    assert max(family_logit_error(each, sample) for each in (folder, out, kept, back)) < 1e-4


def test_an_older_gguf_of_latent_attention_opens_and_is_written_as_a_new_one(out):
    new = as_stored(written(FAMILIES / "deepseek-v3", out, "gguf"))
    folder = as_stored(FAMILIES / "deepseek-v3").tensors
    tensors = {
        name: each
        for name, each in new.tensors.items()
        if not name.endswith("_b.weight") or "attn_q" in name
    }
    for layer in range(2):
        tensors[f"blk.{layer}.attn_kv_b.weight"] = folder[
            f"model.layers.{layer}.self_attn.kv_b_proj.weight"
        ]
    keys = {key: value for key, value in new.metadata.items() if not key.endswith("_mla")}
    sizes = {"head_count_kv": 2, "key_length": 40, "value_length": 16}
    keys |= {f"deepseek2.attention.{key}": np.uint32(size) for key, size in sizes.items()}
    old = written(replace(new, tensors=tensors, metadata=keys), out.with_name("old"), "gguf")
    assert "blk.0.attn_kv_b.weight" in as_stored(old).tensors
    assert family_logit_error(old, "deepseek-v3") < 1e-4
    renewed = written(
        ggmlkit.load(old, config={"context_length": 99}), out.with_name("new"), "gguf"
    )
    assert as_stored(renewed).metadata["deepseek2.attention.key_length_mla"] == 40
    assert as_stored(renewed).tensors.keys() == new.tensors.keys()


def test_experts_may_be_transposed_as_qwen3_vl_has_them(tmp_path):
    folder = copied(FAMILIES / "qwen3-vl-moe", tmp_path)
    tensors = {
        name: each.swapaxes(1, 2).copy() if ".experts." in name else each
        for name, each in arrays(folder).items()
    }
    rewrite_tensors(folder, tensors)
    assert family_logit_error(folder, "qwen3-vl-moe") < 1e-4


def test_llama_quantize_may_drop_a_leading_axis(out):
    stored = as_stored(written(FAMILIES / "granite-hybrid", out, "gguf"))
    name = "blk.0.ssm_norm.weight"
    tensors = {**stored.tensors, name: replace(stored.tensors[name], shape=(64,))}
    path = written(replace(stored, tensors=tensors), out.with_name("flat"), "gguf")
    assert as_stored(path).tensors[name].shape == (64,)
    assert family_logit_error(path, "granite-hybrid") < 1e-4


@pytest.mark.parametrize(
    ("sample", "keys", "cause"),
    [
        ("qwen4", {}, "llama.cpp runs Qwen 4 only with experts"),
        ("qwen4-exp", {"output_gate_type": "silu"}, "sigmoid_gate"),
        ("llama4-chunked", {}, "sliding_window = 10"),
        ("deepseek-v3", {"rope_interleave": False}, "rope_neighbours"),
        ("lfm2-moe", {"routed_scaling_factor": 2.0}, "expert_weights_scale"),
        ("granite-hybrid", {"time_step_limit": [0.1, 1.0]}, "least_time_step"),
        ("muse-glimmer", None, "post_norm_eps"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(sample, keys, cause, cli, tmp_path, out):
    folder = copied(FAMILIES / sample, tmp_path)
    text = json.loads((folder / "config.json").read_text()).get("text_config")
    edit_json(folder / "config.json", **{"text_config": text | {cause: 0.1}} if text else keys)
    assert cause in cli("convert", folder, out, "--to", "gguf", status=1).prose
    assert not out.exists()


@pytest.mark.parametrize(
    "name",
    [
        "arcee", "cohere2", "ernie4_5", "ernie4_5-moe", "exaone4", "gemma", "glm4", "glm4moe",
        "hunyuan-dense", "lfm2moe", "minimax-m2", "mistral4", "olmo2", "olmoe", "qwen3next",
        "qwen3vlmoe", "seed_oss", "granitemoe", "granitehybrid", "deepseek2", "nemotron_h_moe",
    ],
)  # fmt: skip
def test_a_family_without_a_new_block_is_one_short_file(name):
    assert len(inspect.getsource(inspect.getmodule(families()[name])).splitlines()) < 80
