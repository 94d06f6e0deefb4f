"""Every family, in every direction, against transformers' logits.

`fixtures/make_families.py` wrote the samples.
"""

import json

import numpy as np
import pytest
from support import (
    EMBEDDERS,
    FAMILIES,
    HELDOUT,
    POOLED,
    SAMPLES,
    TARGETS,
    as_stored,
    bpe_tokenizer,
    copied,
    edit_json,
    every_expert,
    family_logit_error,
    formats_of,
    like,
    llama,
    logits_of,
    written,
)

import ggmlkit
from ggmlkit.graph import ops
from ggmlkit.models import families

each_sample = pytest.mark.parametrize("sample", SAMPLES)
OF_GGML = ("gpt2", "gptj", "gptneox", "gptneox-serial", "mpt")
ROUTES = [
    (sample, to)
    for sample in SAMPLES
    for to in formats_of(sample)
    if (to == "gguf" or sample in OF_GGML) and sample != "llama4-chunked"  # no key holds its chunk
]
BEYOND_LLAMA_CPP = {"qwen2-window", "qwen4"}  # so that their GGUFs need --lossy
IN_GGUF = [sample for sample, to in ROUTES if to == "gguf"]


def test_every_family_of_text_has_a_sample():
    covered = {ggmlkit.load(FAMILIES / sample).architecture for sample in SAMPLES}
    covered |= {ggmlkit.load(EMBEDDERS / sample).architecture for sample in POOLED}
    assert covered == families().keys() - {"nanochat", "whisper"}


@each_sample
@pytest.mark.parametrize(
    ("backend", "batch"), [("numpy", 256), ("numpy", 5), ("jit", 256), ("jit", 1), ("jit", 7)]
)
def test_logits_are_transformers(sample, backend, batch):
    assert family_logit_error(FAMILIES / sample, sample, backend, batch=batch) < 1e-4


@each_sample
def test_only_the_inputs_of_a_graph_are_left_to_numpy(sample):
    model = ggmlkit.Model(ggmlkit.load(FAMILIES / sample), "jit")
    model.logits([1, 2])
    (binding,) = model.runner.backend._bindings.values()
    assert {type(stage) for stage in binding.stages if isinstance(stage, ops.Node)} <= {
        ops.Embed,
        ops.NgramEmbed,
        ops.Angles,
    }


@pytest.mark.parametrize(("sample", "to"), ROUTES)
def test_it_computes_the_same_in_another_format_and_back(sample, to, out):
    source = ggmlkit.load(FAMILIES / sample)
    # Which then has placeholders for tokens.
    written(source, out, to, outtype="f32", lossy=to == "ggml" or sample in BEYOND_LLAMA_CPP)
    back = written(out, out.with_name("back"), "hf", outtype="f32", lossy=to == "ggml")
    for path in (out, back):
        assert family_logit_error(path, sample) < 1e-4
    difference = ggmlkit.diff(source, out)
    assert (difference["config"], difference["only_in_model"], difference["only_in_other"]) == (
        {},
        [],
        [],
    )
    assert {entry["error"] for entry in difference["tensors"]} == {0}


@pytest.mark.parametrize("sample", IN_GGUF)
def test_narrowing_on_the_way_back_gives_the_original_values(sample, out):
    back = ggmlkit.load(
        written(
            written(FAMILIES / sample, out, "gguf", lossy=sample in BEYOND_LLAMA_CPP),
            out.with_name("back"),
            "hf",
            outtype="bf16",
        )
    )
    assert max(entry["max_difference"] for entry in ggmlkit.diff(out, back)["tensors"]) < 1e-6


@pytest.mark.parametrize("sample", IN_GGUF)
def test_quantised_blocks_are_copied_and_run_in_place(sample, out):
    source = ggmlkit.load(FAMILIES / sample, config=every_expert(sample))
    lossy = sample in BEYOND_LLAMA_CPP
    quantised = ggmlkit.load(written(source, out, "gguf", outtype="q8_0", lossy=lossy))
    copy = ggmlkit.load(
        written(
            ggmlkit.load(out, config={"norm_eps": 1e-3}), out.with_name("copy"), "gguf", lossy=lossy
        )
    )
    assert all(tensor.same_bytes(copy.tensors[name]) for name, tensor in quantised.tensors.items())
    assert ggmlkit.load(copy.files[0]).config["norm_eps"] == 1e-3
    tokens = list(range(3, 40))
    exact, fast = (ggmlkit.Model(quantised, backend).logits(tokens) for backend in ("numpy", "jit"))
    original = ggmlkit.Model(source, "numpy").logits(tokens)
    # Activations get 8 bits, as weights did.
    assert np.abs(fast - exact).mean() < 2 * np.abs(exact - original).mean()
    assert np.abs(exact - original).mean() < 0.05
    back = ggmlkit.load(written(out, out.with_name("back"), "hf", outtype="f32"))
    np.testing.assert_allclose(ggmlkit.Model(back, "numpy").logits(tokens), exact, atol=1e-4)


@each_sample
def test_the_commands_work(sample, cli, out, tmp_path):
    folder = written(like(sample, bpe_tokenizer(tmp_path), **every_expert(sample)), out, "hf")
    to = "gguf" if sample in IN_GGUF and sample not in BEYOND_LLAMA_CPP else "hf"
    result = out.with_name("result")
    check = cli(
        "convert", folder, result, "--to", to, "--outtype", "f16", "--check", "--json"
    ).json["check"]
    assert check["same_tokens"]
    assert 0 < check["max_logit_difference"] < 0.05
    report = cli(
        "inspect", result, "--verify", "--graph", dot := out.with_name("graph.dot"), "--json"
    ).json
    assert (report["verified"], report["remarks"], report["runs_with"][0]) == (True, [], "ggmlkit")
    assert "blk.1.attn_output.weight" in dot.read_text()
    chats = [
        cli("eval", path, "--chat", "-i", "Hi", "-t", 0, "--max-tokens", 2, "--json").json
        for path in (folder, result)
    ]
    assert chats[0]["prompt_tokens"] == chats[1]["prompt_tokens"]
    measured = cli(
        "eval", result, "--perplexity", HELDOUT, "--chunks", 1, "--against", folder, "--json"
    ).json
    assert measured["kl_mean"] < 1e-4


@each_sample
def test_every_family_has_our_names_unless_the_files_own_are_asked_for(sample, cli):
    config = json.loads((FAMILIES / sample / "config.json").read_text())
    own = cli("inspect", FAMILIES / sample, "--no-canonical", "--json").json
    assert own["architecture"] == config["model_type"]
    assert all(entry["name"] == entry["source_name"] for entry in own["tensors"])
    assert own["config"].items() <= config.items()
    ours = cli("inspect", FAMILIES / sample, "--json").json
    assert ours == cli("inspect", FAMILIES / sample, "--canonical", "--json").json
    assert ours["config"]["layer_count"] >= 2
    assert "blk.1.attn_output.weight" in [entry["name"] for entry in ours["tensors"]]


@pytest.mark.parametrize("to", TARGETS)
def test_llama_has_an_own_view_in_every_format_too(to, out):
    path = written(llama(), out, to)
    own = as_stored(path)
    assert not own.canonical
    assert all(name == tensor.source_name for name, tensor in own.tensors.items())
    assert np.array_equal(logits_of(own), logits_of(path))


@each_sample
def test_every_family_refuses_an_unknown_key_that_may_count(sample, cli, tmp_path, out):
    folder = copied(FAMILIES / sample, tmp_path)
    text = json.loads((folder / "config.json").read_text()).get("text_config")
    key = {"attention_twist": 2}
    edit_json(folder / "config.json", **({"text_config": text | key} if text else key))
    flags = ["--tokens", "1,2", "--save-logits", out, "--backend", "numpy"]
    assert "--ignore-key attention_twist" in cli("eval", folder, *flags, status=1).err
    cli("eval", folder, *flags, "--ignore-key", "attention_twist")


@each_sample
@pytest.mark.parametrize("settings", [{}, {"norm_eps": 0.01}])
def test_a_folder_from_a_folder_keeps_every_tensor(sample, settings, out):
    source = as_stored(FAMILIES / sample)
    copy = as_stored(written(ggmlkit.load(FAMILIES / sample, config=settings), out, "hf"))
    if settings:
        assert sum(t.size for t in copy.tensors.values()) == sum(
            t.size for t in source.tensors.values()
        )
        assert ggmlkit.load(out).config["norm_eps"] == 0.01
    else:
        assert all(tensor.same_bytes(copy.tensors[name]) for name, tensor in source.tensors.items())
        assert copy.metadata["config.json"] == source.metadata["config.json"]


@pytest.mark.parametrize("sample", ["gemma3", "mistral3", "qwen2.5-vl", "qwen3-vl", "qwen3.5"])
def test_what_a_multimodal_folder_loses_is_noted(sample, cli, out):
    ran = cli("convert", FAMILIES / sample, out, "--to", "gguf").prose
    assert "no mmproj is written" in ran  # these samples have only a stub of a tower
    assert (
        "no mmproj"
        not in cli("convert", FAMILIES / sample, out.with_name("copy"), "--to", "hf").prose
    )


def test_edits_under_the_files_own_names_count():
    source = as_stored(FAMILIES / "gpt2")
    final = {
        name: 2 * source.tensors[name].numpy()
        for name in ("transformer.ln_f.weight", "transformer.ln_f.bias")
    }
    plain = ggmlkit.Model(source, "numpy").logits([1, 2])
    np.testing.assert_allclose(
        ggmlkit.Model(source.replace(tensors=final), "numpy").logits([1, 2]), 2 * plain, atol=1e-5
    )
    for key in ("layer_norm_epsilon", "norm_eps"):
        assert (
            ggmlkit.Model(source.replace(config={key: 0.5}), "numpy").checkpoint.config["norm_eps"]
            == 0.5
        )
