"""Calibrated rounding, on every family and for every target."""

import numpy as np
import pytest
from support import (
    DEMO,
    FAMILIES,
    HELDOUT,
    NANOCHAT,
    SAMPLES,
    TARGETS,
    WISP,
    divergence,
    every_expert,
    like,
    llama,
    written,
)

import ggmlkit
from ggmlkit.calibration import imatrix
from ggmlkit.calibration.stages import cut
from ggmlkit.calibration.text import joined_length
from ggmlkit.translation import build_graph

SHORT = {"calibrate": "auto", "calibration_tokens": 1024, "threads": 1}
LONGER = SHORT | {"calibration_tokens": 4096}


@pytest.mark.parametrize("outtype", ["q4_0", "q3_k_m"])
def test_a_trained_model_gains_on_text_that_it_was_not_given(outtype, tmp_path):
    source = written(DEMO, tmp_path / "f16.gguf", outtype="f16")
    # Off the q4_0 grid that it lies on.
    noisy = {name: t.numpy() for name, t in ggmlkit.load(source).tensors.items()}
    noise = np.random.default_rng(0)
    source = ggmlkit.load(source).replace(
        tensors={n: v * noise.normal(1, 0.1, v.shape) for n, v in noisy.items()}
    )
    # Which has no inputs to calibrate on.
    types = {"outtype": outtype, "tensor_types": {"token_embd*": "f16"}}
    plain = written(source, tmp_path / "plain.gguf", **types)
    ours = written(source, tmp_path / "ours.gguf", **types, **SHORT | {"calibration_tokens": 2048})
    assert divergence(source, ours) < 0.6 * divergence(source, plain)


@pytest.mark.parametrize("sample", SAMPLES)
def test_calibration_leaves_every_family_computing_the_same(sample, out):
    config = ggmlkit.load(FAMILIES / sample).config
    widths = ("embedding_length", "feed_forward_length", "head_size")
    source = like(sample, **{key: 4 * config[key] for key in widths}, **every_expert(sample))
    to = "ggml" if sample == "gptj" else "gguf"
    plain = written(source, out.with_name("plain"), to, outtype="q8_0", lossy=True)
    ours = written(source, out, to, outtype="q8_0", lossy=True, **SHORT)
    assert divergence(source, ours) < 1.2 * divergence(source, plain)
    assert ours.read_bytes() != plain.read_bytes()


@pytest.mark.parametrize("to", [*TARGETS[:6], "llama2c-v2"])
def test_every_target_that_quantises_gains(to, out):
    outtype = "q8_0" if to == "llama2c-v2" else "q4_1"
    source = llama(
        kv_head_count=4,
        embedding_length=128,
        feed_forward_length=512,
        norm_eps=1e-6,
        context_length=2048,
    )
    plain = written(source, out.with_name("plain"), to, outtype=outtype, lossy=True)
    ours = written(source, out, to, outtype=outtype, lossy=True, **LONGER)
    same = {"config": {"norm_eps": 1e-6}}
    assert divergence(source, ggmlkit.load(ours, **same)) < divergence(
        source, ggmlkit.load(plain, **same)
    )


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_stages_that_make_keys_are_found_in_every_family(sample):
    checkpoint = ggmlkit.load(FAMILIES / sample)
    names = {tensor: name for name, tensor in checkpoint.tensors.items()}
    for stage in cut(build_graph(checkpoint)):
        roles = {names[node.weight].split(".")[-2] for node in stage.products}
        assert stage.makes_keys == (
            bool(roles & {"attn_k", "attn_v", "attn_qkv", "attn_kv_a_mqa"})
            and not roles & {"ssm_beta", "ssm_ba"}
        )


def test_nanochat_is_calibrated_too(out):
    plain = written(NANOCHAT, out.with_name("plain"), "gguf", outtype="q4_0")
    ours = written(NANOCHAT, out, "gguf", outtype="q4_0", **LONGER)
    assert divergence(NANOCHAT, ours) < divergence(NANOCHAT, plain)


@pytest.mark.parametrize("text", ["auto", HELDOUT])
def test_the_same_command_gives_the_same_bytes(text, tmp_path):
    options = {"outtype": "q4_0", "calibrate": text, "calibration_tokens": 1024}
    first, second = (written(WISP, tmp_path / name / "m.gguf", **options) for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_only_the_rounded_matrices_change(out):
    ours = written(WISP, out, "gguf", outtype="q4_0", **SHORT)
    differing = [entry for entry in ggmlkit.diff(WISP, ours)["tensors"] if entry["error"]]
    assert differing and not [entry for entry in differing if "norm" in entry["name"]]


def test_a_matrix_that_saw_too_few_tokens_gets_plain_rounding(out):
    plain = ggmlkit.load(written(llama(), out.with_name("plain"), "gguf", outtype="q4_0"))
    result = ggmlkit.convert(
        llama(), out, to="gguf", outtype="q4_0", calibrate="auto", calibration_tokens=16
    )
    assert any("ffn_down" in warning and "too few tokens" in warning for warning in result.warnings)
    name = "blk.0.ffn_down.weight"
    assert np.array_equal(ggmlkit.load(out).tensors[name].numpy(), plain.tensors[name].numpy())


def _wide_mixture(sample):
    return like(sample, embedding_length=128, expert_feed_forward_length=64, **every_expert(sample))


@pytest.mark.parametrize(
    ("sample", "outtype"),
    [("qwen3.5-moe", "q4_0"), ("gemma4-moe", "q4_0"), ("gpt-oss", "mxfp4_moe")],
)
def test_experts_gain(sample, outtype, out):
    source = _wide_mixture(sample)
    types = {
        "outtype": outtype,
        "tensor_types": {"*_exps": outtype.removesuffix("_moe"), "*": "f32"},
    }
    plain = written(source, out.with_name("plain"), "gguf", **types)
    assert divergence(source, written(source, out, "gguf", **types, **LONGER)) < 0.9 * divergence(
        source, plain
    )


def test_an_expert_that_saw_too_few_tokens_gets_plain_rounding(out):
    source = like("gpt-oss").replace(tensors={"blk.1.ffn_gate_inp.bias": [0, -1e3, 0]})
    plain = ggmlkit.load(written(source, out.with_name("plain"), "gguf", outtype="q4_0"))
    result = ggmlkit.convert(
        source, out, to="gguf", outtype="q4_0", save_imatrix=out.with_name("imatrix"), **SHORT
    )
    assert any(
        "expert of blk.1.ffn_gate_exps" in warning and "too few" in warning
        for warning in result.warnings
    )
    ours, theirs = (
        each.tensors["blk.1.ffn_up_exps.weight"].numpy() for each in (ggmlkit.load(out), plain)
    )
    assert (ours == theirs).all(axis=(1, 2)).tolist() == [False, True, False]
    means = imatrix.read(out.with_name("imatrix"), source)["blk.1.ffn_up_exps.weight"]
    assert (means == 1).all(axis=1).tolist() == [False, True, False]


def test_a_budget_is_spent_on_experts_too(out):
    result = ggmlkit.convert(_wide_mixture("qwen3-moe"), out, to="gguf", size="7bpw", **SHORT)
    assert 6.8 < result.bits_per_weight <= 7


@pytest.mark.parametrize(
    ("context", "count", "window"), [(4096, 8, 1024), (600, 8, 512), (4096, 6, 768), (256, 8, 256)]
)
def test_sequences_are_joined_as_far_as_the_context_and_their_number_allow(context, count, window):
    assert joined_length(llama(context_length=context), count, 256) == window
