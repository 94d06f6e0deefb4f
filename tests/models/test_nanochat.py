import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import FIXTURES, NANOCHAT, copied, edit_json, expected, logit_error, logits_of, written

import ggmlkit
from ggmlkit.models.decoders.nanochat import Nanochat

GENERATIONS = ["2025-10", "2026-07"]
each_generation = pytest.mark.parametrize("generation", GENERATIONS)


def load(generation):
    return ggmlkit.load(FIXTURES / "nanochat" / generation)


def january(out):
    """The generation between: value embeddings with wide gates and windows, but no smear."""
    latest = ggmlkit.load(NANOCHAT)
    gates = {
        name: np.tile(tensor.numpy(), 3)[:, :32]
        for name, tensor in latest.tensors.items()
        if "value_gate" in name
    }
    dropped = dict.fromkeys(("smear_gate.weight", "smear_lambda", "backout_lambda"))
    edited = latest.replace(
        tensors=gates | dropped, config={"smear_channels": 0, "value_gate_channels": 32}
    )
    return ggmlkit.load(written(edited, out, "torch", lossy=True))


@each_generation
@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_logits_are_upstreams(generation, backend):
    assert logit_error(load(generation), f"nanochat/{generation}", backend) < 2e-3


@each_generation
def test_greedy_continuations_are_upstreams(generation):
    model = ggmlkit.Model(load(generation), "numpy")
    for case in expected("nanochat")[generation]["greedy"]:
        state = model.start()
        logits = state.feed(case["prompt_ids"])
        for token, gap in zip(case["ids"], case["logit_gaps"]):
            assert logits.argmax() == token or gap < 2e-3
            logits = state.feed([token])


@pytest.mark.parametrize("generation", [*GENERATIONS, "january"])
@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_cached_decoding_equals_the_full_pass_beyond_every_window(generation, backend, out):
    checkpoint = january(out) if generation == "january" else load(generation)
    count = checkpoint.config["training_length"] + 40
    assert count > max(checkpoint.config["short_window"], checkpoint.config["long_window"]) + 1
    whole = logits_of(checkpoint, "numpy", count, batch=count)
    np.testing.assert_allclose(logits_of(checkpoint, backend, count, batch=1), whole, atol=5e-4)


def test_the_generation_is_told_by_its_keys(out):
    checkpoint = january(out)
    assert "January to March 2026" in checkpoint.notes[0]
    assert (checkpoint.config["rope_base"], checkpoint.config["qk_multiplier"]) == (10000, 1)
    assert checkpoint.config["context_length"] == 10 * checkpoint.config["training_length"]


@each_generation
def test_gguf_and_back_keeps_constants_tokenizer_and_logits(generation, out):
    source = load(generation)
    result = ggmlkit.convert(source, out, to="gguf", outtype="f32")
    assert any("llama.cpp does not run" in warning for warning in result.warnings)
    assert gguf.GGUFReader(out).fields["general.architecture"].contents() == "nanochat"
    for copy in (ggmlkit.load(out), ggmlkit.load(written(out, out.with_name("folder"), "torch"))):
        assert copy.config == source.config
        assert copy.sampling == source.sampling
        np.testing.assert_array_equal(logits_of(copy), logits_of(source))
        for case in expected("nanochat")[generation]["strings"]:
            assert ggmlkit.Tokenizer(copy.vocabulary).encode(case["text"]) == case["ids"]


@pytest.mark.parametrize("outtype", ["f16", "q8_0"])
def test_a_squared_relu_beyond_f16s_range_survives(outtype, out):
    source = ggmlkit.load(NANOCHAT)
    scaled = {"blk.0.ffn_up.weight": 1e3, "blk.0.ffn_down.weight": 1e-2}
    loud = source.replace(
        tensors={name: source.tensors[name].numpy() * factor for name, factor in scaled.items()}
    )
    written(loud, out, "gguf", outtype=outtype)
    np.testing.assert_allclose(logits_of(out, "jit"), logits_of(out), atol=0.3)


def test_the_first_released_gguf_still_opens_whole():
    checkpoint = ggmlkit.load(FIXTURES / "nanochat-v1.gguf")
    assert ggmlkit.verify(checkpoint) == []
    assert checkpoint.tensors.keys() == Nanochat.of(checkpoint).table.shapes().keys()
    assert (
        checkpoint.config | {"qk_multiplier": 1.2, "smear_channels": 24, "short_window": 128}
        == checkpoint.config
    )
    model = ggmlkit.Model(checkpoint, "numpy")
    assert (
        model.tokenizer.encode("Hello world")
        == expected("nanochat")["2026-07"]["strings"][1]["ids"]
    )
    np.testing.assert_allclose(
        model.logits([1, 2, 3])[-1, :3], [-1.83712, -2.3151, -1.57579], atol=1e-4
    )


def test_a_newer_format_version_is_refused(out):
    data = (FIXTURES / "nanochat-v1.gguf").read_bytes()
    out.write_bytes(data.replace(b"format_version\4\0\0\0\1", b"format_version\4\0\0\0\2"))
    with pytest.raises(ggmlkit.UnsupportedError, match="newer ggmlkit"):
        ggmlkit.load(out)


def test_upstreams_folders_give_the_latest_step_and_the_separate_tokenizer(tmp_path):
    folder = shutil.copytree(NANOCHAT, tmp_path / "base_checkpoints" / "d4")
    (tmp_path / "tokenizer").mkdir()
    (folder / "tokenizer.pkl").rename(tmp_path / "tokenizer" / "tokenizer.pkl")
    (folder / "model_99.pt").write_bytes(b"an earlier step")
    checkpoint = ggmlkit.load(folder)
    assert checkpoint.files[0].name == "model_000331.pt"
    assert checkpoint.vocabulary.tokens[checkpoint.vocabulary.bos] == "<|bos|>"


def test_endoftext_serves_where_bos_is_absent(out):
    source = ggmlkit.load(NANOCHAT)
    tokens = tuple(token.replace("<|bos|>", "<|endoftext|>") for token in source.vocabulary.tokens)
    written(replace(source, vocabulary=replace(source.vocabulary, tokens=tokens)), out, "torch")
    assert ggmlkit.Tokenizer(ggmlkit.load(out).vocabulary).encode("", bos=True) == [512]


def test_unknown_keys_and_tensors_are_refused_by_name(tmp_path):
    with pytest.raises(ggmlkit.UnsupportedError, match="bigram_embed"):
        ggmlkit.Model(
            ggmlkit.load(NANOCHAT).replace(tensors={"bigram_embed.weight": np.ones((2, 2))})
        )
    meta = copied(NANOCHAT, tmp_path) / "meta_000331.json"
    edit_json(meta, model_config=json.loads(meta.read_text())["model_config"] | {"n_experts": 8})
    with pytest.raises(ggmlkit.UnsupportedError, match="n_experts"):
        ggmlkit.Model(ggmlkit.load(meta.parent))


def test_a_constant_that_the_folder_cannot_store_is_refused(out):
    with pytest.raises(ggmlkit.UnsupportedError, match="rope_base"):
        ggmlkit.convert(ggmlkit.load(NANOCHAT, config={"rope_base": 5000}), out, to="torch")
