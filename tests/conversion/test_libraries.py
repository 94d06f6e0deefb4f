"""Folders for MLX and compressed-tensors. `make peers` has those libraries load them."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from support import (
    FAMILIES,
    TUNES,
    VISION,
    divergence,
    like,
    llama,
    logits_of,
    stored_bytes,
    written,
)

import ggmlkit
from ggmlkit.calibration.encoding import encode
from ggmlkit.quant import BF16, F16, F32, PLAIN
from ggmlkit.quant.streams import stream_type
from ggmlkit.quant.table import float8_rows

CT = "compressed-tensors"
WIDE = {"embedding_length": 256, "feed_forward_length": 256, "layer_count": 1}


def types_of(path):
    return {name: each.type for name, each in ggmlkit.load(path).tensors.items()}


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("group", "floats"), [(32, F16), (64, BF16)])
def test_the_kernels_encode_as_numpy_does(bits, group, floats):
    rows = np.random.default_rng(0).normal(size=(16, 128)).astype(np.float32)
    kind = stream_type(bits, group, floats, symmetric=bits == 8 and group == 32)
    blocks = encode(kind, rows, None, compiled=False)
    np.testing.assert_array_equal(encode(kind, rows, None, compiled=True), blocks)
    assert np.sqrt(np.square(kind.decode(blocks) - rows).mean()) < 1.9 * 2.0**-bits


@pytest.mark.parametrize(
    ("outtype", "group"),
    [("int2", 64), ("int3", 32), ("int4", 128), ("int5", 64), ("int6", 32), ("int8", 64)],
)
def test_the_kernels_multiply_in_place(outtype, group, out):
    folder = written(llama(**WIDE), out, "mlx", outtype=outtype, group_size=group, check=False)
    exact = logits_of(folder)
    for batch in (1, 40):
        assert np.abs(logits_of(folder, "jit", batch=batch) - exact).max() < 0.1 * exact.std()


def test_fp8_takes_the_nearest_byte():
    values = PLAIN["f8_e4m3"].decode(np.arange(256, dtype=np.uint8))
    row = np.random.default_rng(0).normal(size=(1, 4096)).astype(np.float32) ** 5
    blocks = float8_rows(4096).encode(row)
    scaled = row[0] / F32.decode(blocks[:, 4096:])[0]
    nearest = np.nanmin(abs(scaled[:, None] - values), axis=1)
    np.testing.assert_allclose(abs(scaled - values[blocks[0, :4096]]), nearest, atol=1e-4)


@pytest.mark.parametrize(
    ("to", "outtype"),
    [
        ("mlx", "q4_0"),
        ("mlx", "q4_1"),
        ("mlx", "q5_0"),
        ("mlx", "q8_0"),
        (CT, "q4_0"),
        (CT, "q8_0"),
    ],
)
@pytest.mark.parametrize("sample", ["llama-yarn", "qwen3-moe"])
def test_codes_are_kept_there_and_back(sample, to, outtype, out):
    first = written(
        like(sample, embedding_length=64),
        out.with_name("a.gguf"),
        outtype=outtype,
        pure=True,
        lossy=True,
    )
    there = ggmlkit.convert(first, out, to=to)
    assert "quantise" not in {each.method for each in there.tensors}
    back = ggmlkit.load(written(out, out.with_name("b.gguf"), lossy=True)).tensors
    for name, tensor in ggmlkit.load(first).tensors.items():
        if name.startswith("blk.") and tensor.storage.quantised:
            assert (back[name].type, stored_bytes(back[name])) == (outtype, stored_bytes(tensor))


def test_a_latent_keeps_its_codes_in_mlx(out):
    source = like("deepseek-v3", latent_size=64, head_size=72, rotary_size=8, value_size=32)
    first = written(source, out.with_name("a.gguf"), outtype="q8_0", lossy=True)
    back = ggmlkit.load(written(written(first, out, "mlx"), out.with_name("b.gguf"), lossy=True))
    for name in ("blk.0.attn_k_b.weight", "blk.0.attn_v_b.weight"):
        assert back.tensors[name].type == "q8_0"
        assert stored_bytes(back.tensors[name]) == stored_bytes(ggmlkit.load(first).tensors[name])


def test_a_k_mix_keeps_the_codes_that_fit_and_rounds_none_again(out):
    first = written(llama(**WIDE), out.with_suffix(".gguf"), outtype="q4_k_m")
    result = ggmlkit.convert(first, out, to="mlx")
    assert {(each.source_type, each.type) for each in result.tensors if len(each.shape) > 1} == {
        ("q4_k", "int4_offset"),
        ("q6_k", "f16"),
    }
    assert max(each.error for each in result.tensors) < 2e-3
    assert any("cannot keep the codes" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("to", "outtype"), [("mlx", "int3"), ("mlx", "int8"), (CT, "int4"), (CT, "fp8")]
)
def test_calibration_gains_and_its_codes_are_written(to, outtype, out):
    source = FAMILIES.parent / "hf"
    options = {"outtype": outtype, "lossy": True, "check": False}
    plain = written(source, out.with_name("plain"), to, **options)
    calibrated = written(source, out, to, calibrate="auto", calibration_effort="low", **options)
    assert divergence(source, calibrated) < divergence(source, plain)


def test_blocks_that_a_folder_would_tear_are_rounded_once(out):
    """The heads of its values are shorter than a group, and a folder has them in another order."""
    source = like("qwen3.5", embedding_length=64)
    options = {"outtype": "int4", "check": False}
    plain = written(source, out.with_name("plain"), "mlx", **options)
    calibrated = written(source, out, "mlx", calibrate="auto", calibration_effort="low", **options)
    first, second = (ggmlkit.load(each).tensors for each in (plain, calibrated))
    for name, is_same in {"blk.0.ssm_out.weight": True, "blk.0.ffn_up.weight": False}.items():
        assert np.array_equal(first[name].numpy(), second[name].numpy()) == is_same


@pytest.mark.parametrize(("to", "size", "least"), [("mlx", 400_000, 0.9), (CT, 900_000, 0.85)])
def test_a_size_mixes_widths(to, size, least, out):
    result = ggmlkit.convert(llama(**WIDE), out, to=to, size=size, calibration_effort="low")
    assert least * size < result.bytes <= size
    assert len(Counter(types_of(out).values())) > 2


def test_a_mix_for_vllm_names_each_matrix_once_and_the_experts_first(out):
    source = like("qwen2-moe", embedding_length=128)
    fixed = {"attn_v": "int8", "ffn_*_shexp": "int8"}
    result = ggmlkit.convert(source, out, to=CT, outtype="int4", tensor_types=fixed, check=False)
    assert any("dequantize=True" in warning for warning in result.warnings)
    groups = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"]

    def bits(module):
        matching = (
            group["weights"]["num_bits"]
            for group in groups.values()
            for target in group["targets"]
            if re.match(target.removeprefix("re:"), f"language_model.model.layers.1.{module}")
        )
        return list(matching)

    assert bits("self_attn.q_proj") == bits("mlp.shared_expert.up_proj") == [8]
    assert bits("self_attn.o_proj") == bits("mlp.experts.0.gate_proj") == [4]
    assert ".experts" in groups["group_0"]["targets"][0]


def test_a_size_is_spent_on_matrices_that_a_folder_joins(out):
    ggmlkit.convert(FAMILIES / "qwen3-next", out, to="mlx", size="11bpw", calibration_effort="low")
    types = types_of(out)
    assert types["blk.0.attn_qkv.weight"] == types["blk.0.attn_gate.weight"] != "int2_offset"


def test_what_vllm_fuses_has_one_type(out):
    fixed = {"attn_v": "bf16"}
    written(llama(**WIDE), out, CT, outtype="int4", tensor_types=fixed)
    types = types_of(out)
    assert {types[f"blk.0.attn_{role}.weight"] for role in "qkv"} == {"bf16"}
    assert types["blk.0.attn_output.weight"] == "int4"
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert settings["config_groups"]["group_0"]["weights"]["group_size"] == 128


@pytest.mark.parametrize(("sample", "to"), [("gptq", CT), ("gptq", "mlx"), ("awq", "mlx")])
def test_another_librarys_codes_are_kept(sample, to, out):
    result = ggmlkit.convert(TUNES / sample, out, to=to)
    assert "repack" in {each.method for each in result.tensors}
    assert max(each.error for each in result.tensors) < 5e-3


def test_mlx_names_the_tower_that_it_leaves_out(out):
    result = ggmlkit.convert(VISION / "gemma3", out, to="mlx", outtype="int8", check=False)
    assert any("takes only text" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("sample", "options", "cause"),
    [
        ("qwen3", {"to": "mlx", "outtype": "int7"}, "no int7.*int6, int8"),
        ("qwen3", {"to": "mlx", "outtype": "q4_0"}, "no q4_0"),
        ("qwen3", {"to": "gguf", "outtype": "int4"}, "int4 is no type"),
        ("qwen3", {"to": "mlx", "outtype": "int4", "group_size": 48}, "128, 64, 32"),
        ("qwen3", {"to": CT}, "int4, int8, fp8"),
        ("qwen3", {"to": CT, "outtype": "fp8", "group_size": 64}, "no groups"),
        ("../nanochat/2026-07", {"to": "mlx"}, "only the nanochat of October 2025"),
        ("gpt2", {"to": CT, "outtype": "int4"}, "attn_qkv.*most of the model"),
        ("gemma2", {"to": "mlx"}, "window of 9 tokens"),
        ("phi3", {"to": "mlx"}, "longrope"),
        ("inkling2", {"to": "mlx"}, "cannot be written as mlx"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(sample, options, cause, out):
    with pytest.raises(ggmlkit.Error, match=cause):
        ggmlkit.convert(FAMILIES / sample, out, **options)
    assert not out.exists()
