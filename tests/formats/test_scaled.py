"""The newest types, and the scales that a GGUF or a folder keeps beside a matrix."""

import hashlib

import numpy as np
import pytest
from support import as_stored, edit_json, every_expert, in_nvfp4, logits_of, written

import ggmlkit
from ggmlkit.graph import ops
from ggmlkit.quant import GGML_IDS, ggml_type

WIDE = {"embedding_length": 128, "head_size": 64, "feed_forward_length": 64, "vocab_size": 512}
EXPERTS = {"expert_feed_forward_length": 64}
DELTA = {"linear_key_size": 64, "linear_value_size": 64}
MODELS = {"llama-yarn": WIDE, "qwen3-moe": WIDE | EXPERTS, "qwen3.5": WIDE | DELTA}
# Of what ggml's own functions give. tests/newest compares with those themselves.
DIGESTS = {"q1_0": "2696a324", "q2_0": "d2077ba7", "nvfp4": "4c4712be"}


def left_to_numpy(model):
    runner = ggmlkit.Model(model, "jit")
    runner.logits([1, 2])
    (binding,) = runner.runner.backend._bindings.values()
    return [stage for stage in binding.stages if isinstance(stage, ops.Product)]


@pytest.mark.parametrize("name", DIGESTS)
def test_the_decoders_are_ggmls(name):
    kind = ggml_type(GGML_IDS[name])
    blocks = np.random.default_rng(0).integers(256, size=(64, kind.size), dtype=np.uint8)
    blocks[:, 1] &= 0xBF  # so that no scale is NaN
    assert hashlib.sha256(kind.decode(blocks) + 0).hexdigest()[:8] == DIGESTS[name]


@pytest.mark.parametrize("library", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("sample", MODELS)
def test_a_folder_in_nvfp4_keeps_its_codes_and_runs_on_kernels(sample, library, tmp_path, out):
    folder, twin = in_nvfp4(
        sample, tmp_path / "small", library, **MODELS[sample], **every_expert(sample)
    )
    path = written(folder, out, "gguf")
    types = {name: tensor.type for name, tensor in as_stored(path).tensors.items()}
    for name in [name for name in types if "ffn_down" in name and name.endswith("weight")]:
        assert (types[name], types[name.replace("weight", "scale")]) == ("nvfp4", "f32")
    assert "q8_0" not in types.values()
    assert any(name.endswith("input_scale") for name in types) == (library == "modelopt")
    edited = written(
        ggmlkit.load(path, config={"context_length": 99}), out.with_name("set"), "gguf"
    )
    assert {name: tensor.type for name, tensor in as_stored(edited).tensors.items()} == types
    back = written(path, out.with_name("back"), "hf", outtype="f32")
    wanted = logits_of(twin)
    for each in (folder, path, edited, back):
        np.testing.assert_allclose(logits_of(each), wanted, atol=1e-4)
    assert np.abs(logits_of(path, "jit") - wanted).mean() < 0.05
    assert left_to_numpy(ggmlkit.load(path)) == left_to_numpy(ggmlkit.load(folder)) == []


@pytest.mark.parametrize(
    ("sample", "sizes"),
    [
        ("llama-yarn", WIDE | {"feed_forward_length": 96}),  # rows that are not whole blocks
        ("deepseek-v3", WIDE | EXPERTS | {"head_size": 40, "query_rank": 64, "latent_size": 64}),
    ],
)
def test_what_llama_cpp_cannot_scale_gets_another_type(sample, sizes, tmp_path, out):
    folder, twin = in_nvfp4(sample, tmp_path / "small", **sizes, **every_expert(sample))
    types = {tensor.type for tensor in as_stored(written(folder, out, "gguf")).tensors.values()}
    assert {"nvfp4", "q8_0"} <= types
    np.testing.assert_allclose(logits_of(folder), logits_of(twin), atol=1e-4)
    assert np.abs(logits_of(out) - logits_of(twin)).mean() < 0.03


@pytest.mark.parametrize("outtype", ["f16", "q8_0"])
def test_another_type_takes_the_scale_in(outtype, tmp_path, out):
    folder, twin = in_nvfp4("llama-yarn", tmp_path / "small", **WIDE)
    path = written(written(folder, out, "gguf"), out.with_name("other"), "gguf", outtype=outtype)
    assert np.abs(logits_of(path) - logits_of(twin)).mean() < 0.03


def test_modelopts_settings_may_lie_in_a_file_of_their_own(tmp_path):
    folder, twin = in_nvfp4("llama-yarn", tmp_path / "small", **WIDE)
    edit_json(folder / "config.json", quantization_config=None)
    np.testing.assert_allclose(logits_of(folder), logits_of(twin), atol=1e-4)
