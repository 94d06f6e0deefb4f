"""Every family, in every direction, against transformers' logits. `fixtures/make_families.py` wrote the samples."""

import json

import numpy as np
import pytest
from support import (
    FAMILIES,
    HELDOUT,
    SAMPLES,
    bpe_tokenizer,
    every_expert,
    family_logit_error,
    formats_of,
    like,
    written,
)

import ggmlkit
from ggmlkit import architectures
from ggmlkit.graph import ops

each_sample = pytest.mark.parametrize("sample", SAMPLES)
OF_GGML = ("gpt2", "gptj", "gptneox", "gptneox-serial", "mpt")
ROUTES = [(sample, to) for sample in SAMPLES for to in formats_of(sample) if to == "gguf" or sample in OF_GGML]
IN_GGUF = [sample for sample, to in ROUTES if to == "gguf"]


def test_every_language_family_has_a_sample():
    covered = {ggmlkit.load(FAMILIES / sample, canonical=True).architecture for sample in SAMPLES}
    assert covered == architectures.families().keys() - {"nanochat", "whisper"}


@each_sample
@pytest.mark.parametrize(("backend", "batch"), [("numpy", 256), ("numpy", 5), ("jit", 256), ("jit", 1), ("jit", 7)])
def test_logits_are_transformers(sample, backend, batch):
    assert family_logit_error(FAMILIES / sample, sample, backend, batch=batch) < 1e-4


@each_sample
def test_only_the_inputs_of_a_graph_are_left_to_numpy(sample):
    model = ggmlkit.Model(ggmlkit.load(FAMILIES / sample), "jit")
    model.logits([1, 2])
    (binding,) = model._backend._bindings.values()
    assert {type(stage) for stage in binding.stages if isinstance(stage, ops.Node)} <= {ops.Embed, ops.Angles}


@pytest.mark.parametrize(("sample", "to"), ROUTES)
def test_it_computes_the_same_in_another_format_and_back(sample, to, out):
    source = ggmlkit.load(FAMILIES / sample, canonical=True)
    written(source, out, to, outtype="f32", lossy=to == "ggml")  # which then has placeholders for tokens
    back = written(out, out.with_name("back"), "hf", outtype="f32", lossy=to == "ggml")
    for path in (out, back):
        assert family_logit_error(path, sample) < 1e-4
    difference = ggmlkit.diff(source, out)
    assert (difference["config"], difference["only_in_model"], difference["only_in_other"]) == ({}, [], [])
    assert {entry["error"] for entry in difference["tensors"]} == {0}


@pytest.mark.parametrize("sample", IN_GGUF)
def test_narrowing_on_the_way_back_gives_the_original_values(sample, out):
    back = ggmlkit.load(written(written(FAMILIES / sample, out, "gguf"), out.with_name("back"), "hf", outtype="bf16"))
    assert max(entry["max_difference"] for entry in ggmlkit.diff(out, back)["tensors"]) < 1e-6


@pytest.mark.parametrize("sample", IN_GGUF)
def test_quantised_blocks_are_copied_and_run_in_place(sample, out):
    source = ggmlkit.load(FAMILIES / sample, config=every_expert(sample))
    quantised = ggmlkit.load(written(source, out, "gguf", outtype="q8_0"))
    copy = ggmlkit.load(written(ggmlkit.load(out, config={"norm_eps": 1e-3}), out.with_name("copy"), "gguf"))
    assert all(tensor.same_bytes(copy.tensors[name]) for name, tensor in quantised.tensors.items())
    assert ggmlkit.load(copy.files[0], canonical=True).config["norm_eps"] == 1e-3
    tokens = list(range(3, 40))
    exact, fast = (ggmlkit.Model(quantised, backend).logits(tokens) for backend in ("numpy", "jit"))
    original = ggmlkit.Model(source, "numpy").logits(tokens)
    assert np.abs(fast - exact).mean() < 2 * np.abs(exact - original).mean()  # activations get 8 bits, as weights did
    assert np.abs(exact - original).mean() < 0.05
    back = ggmlkit.load(written(out, out.with_name("back"), "hf", outtype="f32"))
    np.testing.assert_allclose(ggmlkit.Model(back, "numpy").logits(tokens), exact, atol=1e-4)


@each_sample
def test_the_commands_work(sample, cli, out, tmp_path):
    folder = written(like(sample, bpe_tokenizer(tmp_path), **every_expert(sample)), out, "hf")
    to = "gguf" if sample in IN_GGUF else "hf"
    result = out.with_name("result")
    check = cli("convert", folder, result, "--to", to, "--outtype", "f16", "--check", "--json").json["check"]
    assert check["same_tokens"]
    assert 0 < check["max_logit_difference"] < 0.05
    report = cli("inspect", result, "--verify", "--graph", dot := out.with_name("graph.dot"), "--json").json
    assert (report["verified"], report["remarks"], report["runs_with"][0]) == (True, [], "ggmlkit")
    assert "blk.1.attn_output.weight" in dot.read_text()
    chats = [
        cli("eval", path, "--chat", "-i", "Hi", "-t", 0, "--max-tokens", 2, "--json").json for path in (folder, result)
    ]
    assert chats[0]["prompt_tokens"] == chats[1]["prompt_tokens"]
    measured = cli("eval", result, "--perplexity", HELDOUT, "--chunks", 1, "--against", folder, "--json").json
    assert measured["kl_mean"] < 1e-4


@each_sample
def test_load_keeps_the_files_own_names_unless_asked(sample, cli):
    config = json.loads((FAMILIES / sample / "config.json").read_text())
    own, ours = (cli("inspect", FAMILIES / sample, *flags, "--json").json for flags in ([], ["--canonical"]))
    assert own["architecture"] == config["model_type"]
    assert all(entry["name"] == entry["source_name"] for entry in own["tensors"])
    if sample != "llama-yarn":  # the first release listed it with our config and its own tensors
        assert own["config"].items() <= config.items()
    assert ours["config"]["layer_count"] >= 2
    assert "blk.1.attn_output.weight" in [entry["name"] for entry in ours["tensors"]]


@each_sample
def test_a_copy_of_a_folder_keeps_every_tensor_and_key(sample, out):
    source, copy = ggmlkit.load(FAMILIES / sample), ggmlkit.load(written(FAMILIES / sample, out, "hf"))
    assert all(tensor.same_bytes(copy.tensors[name]) for name, tensor in source.tensors.items())
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (FAMILIES / sample, out))
    assert after.items() >= before.items()


@pytest.mark.parametrize("sample", ["gemma3", "mistral3", "qwen2.5-vl", "qwen3-vl", "qwen3.5"])
def test_what_a_multimodal_folder_loses_is_noted(sample, cli, out):
    assert "leaves out" in cli("convert", FAMILIES / sample, out, "--to", "gguf").prose
    assert "leaves out" not in cli("convert", FAMILIES / sample, out.with_name("copy"), "--to", "hf").prose


def test_edits_under_the_files_own_names_count():
    source = ggmlkit.load(FAMILIES / "gpt2")
    final = {name: 2 * source.tensors[name].numpy() for name in ("transformer.ln_f.weight", "transformer.ln_f.bias")}
    plain = ggmlkit.Model(source, "numpy").logits([1, 2])
    np.testing.assert_allclose(
        ggmlkit.Model(source.replace(tensors=final), "numpy").logits([1, 2]), 2 * plain, atol=1e-5
    )
    for key in ("layer_norm_epsilon", "norm_eps"):
        assert ggmlkit.Model(source.replace(config={key: 0.5}), "numpy").checkpoint.config["norm_eps"] == 0.5
