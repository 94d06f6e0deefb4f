"""Quantising, checking and explaining by the measure of an embedder's head."""

import numpy as np
import oslex
import pytest
from support import (
    EMBEDDERS,
    HELDOUT,
    POOLED,
    by_another,
    like_embedder,
    lora_pairs,
    peft_folder,
    written,
)

import ggmlkit

LINES = [line for line in HELDOUT.read_text("utf-8").splitlines() if line]


def answers(model):
    model = ggmlkit.Model(model, "numpy")
    if model.checkpoint.config["ranks"]:
        return model.rerank("Who is dead?", LINES[-200:])
    return model.embed(LINES[-200:])


def error(path, source):
    """A shift of all scores alike changes no order."""
    misses = answers(ggmlkit.load(path)) - answers(source)
    return misses.var() if source.config["ranks"] else np.square(misses).mean()


@pytest.mark.parametrize("sample", POOLED)
def test_calibrating_on_a_users_lines_gains(sample, out):
    lines = out.with_name("lines.txt")
    lines.write_text("\n".join(LINES[:-200]), "utf-8")
    source = like_embedder(sample, context_length=256, text_length=None)
    errors = []
    for options in ({}, {"calibrate": lines, "calibration_effort": "low"}):
        path = out.with_name(f"{len(errors)}.gguf")
        ggmlkit.convert(source, path, outtype="q4_0", lossy=True, check=False, **options)
        errors.append(error(path, source))
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.parametrize("sample", ["bert", "xlm-roberta-reranker"])
@pytest.mark.parametrize("effort", ["medium", "high"])
def test_calibrating_on_no_text_gains(sample, effort, out):
    source = like_embedder(sample)
    errors = []
    for options in ({}, {"calibrate": "auto", "calibration_effort": effort}):
        path = out.with_name(f"{len(errors)}.gguf")
        ggmlkit.convert(source, path, outtype="q4_0", check=False, **options)
        errors.append(error(path, source))
    assert errors[1] < errors[0]


@pytest.mark.parametrize("sample", ["nomic-bert", "modernbert-reranker"])
def test_a_size_is_met(sample, out):
    source = like_embedder(sample, 256)
    limit = ggmlkit.convert(source, out.with_name("large.gguf"), outtype="q5_0").bytes
    result = ggmlkit.convert(source, out.with_suffix(".gguf"), size=limit, calibration_effort="low")
    assert 0.9 * limit < result.bytes <= limit


def test_a_check_gives_the_heads_figure(cli, out):
    path = out.with_suffix(".gguf")
    asked = ("--outtype", "q8_0", "--check", "--force")
    found = cli("convert", EMBEDDERS / "bert", path, *asked, "--json").json["check"]
    exact, rounded = (answers(ggmlkit.load(each)) for each in (EMBEDDERS / "bert", path))
    angle = np.degrees(np.arccos(np.vecdot(exact, rounded))).mean()
    assert found["passed"]
    assert found["kl_mean"] is None
    assert 0.5 * angle < found["angle_mean"] < 2 * angle
    ran = cli("convert", EMBEDDERS / "xlm-roberta-reranker", path, *asked)
    assert "pairs in the same order" in ran.prose


@pytest.mark.parametrize(
    ("sample", "keys", "stage", "where"),
    [
        ("bert", {"bert.pooling_type": np.uint32(2)}, "config", "pooling"),
        ("bert", {"ggmlkit.embedding.normalised": None}, "config", "normalised"),
        ("bert", {"bert.attention.layer_norm_epsilon": np.float32(0.5)}, "config", "epsilon"),
        ("qwen3", {"tokenizer.ggml.add_eos_token": np.False_}, "tokens", "add_eos_token"),
        ("qwen3", {"ggmlkit.embedding.prompts": ["a", "b"]}, "config", "prompts"),
        ("embeddinggemma", {"gemma-embedding.rope.freq_base": np.float32(10)}, "config", "rope"),
        (
            "modernbert-reranker",
            {"modern-bert.classifier.pooling_type": np.uint32(2)},
            "config",
            "pooling",
        ),
    ],
)
def test_a_mistake_is_explained_and_mended(cli, sample, keys, stage, where, out, monkeypatch):
    monkeypatch.chdir(out.parent)
    reference = EMBEDDERS / sample
    wrong = by_another(written(reference, out.with_suffix(".gguf"), outtype="f32"), **keys)
    found = cli("eval", wrong, "--against", reference, "--explain", "--json", status=1).json
    (finding,) = found["findings"]
    assert finding["stage"] == stage
    assert where in finding["where"]
    _, *command = oslex.split(finding["mend"])
    cli(*command)
    assert ggmlkit.explain(command[2], reference).findings == ()


def test_a_wrong_tensor_is_found(out):
    stored = ggmlkit.load(written(EMBEDDERS / "bert", out.with_suffix(".gguf"), outtype="f32"))
    name = "blk.1.attn_v.weight"
    tensors = {name: stored.tensors[name].numpy().T}
    wrong = written(stored.replace(tensors=tensors), out.with_name("wrong.gguf"), check=False)
    (finding,) = ggmlkit.explain(wrong, EMBEDDERS / "bert").findings
    assert (finding.stage, finding.where) == ("weights", name)


@pytest.mark.parametrize("sample", POOLED)
def test_inspect_verifies_and_counts_memory(cli, sample, out):
    path = written(EMBEDDERS / sample, out.with_suffix(".gguf"), lossy=True, check=False)
    cli("inspect", path, "--verify")
    cli("inspect", path, "--memory")
    assert "pooling" in cli("inspect", path).out


def test_an_adapter_is_merged(out, tmp_path):
    module = "encoder.layer.0.attention.self.value"
    pairs = lora_pairs({module: (32, 32)})
    adapter = peft_folder(tmp_path / "adapter", pairs, task_type="FEATURE_EXTRACTION")
    path = written(EMBEDDERS / "bert", out.with_suffix(".gguf"), outtype="f32", lora=adapter)
    a, b = pairs.values()
    before, after = (
        ggmlkit.load(each).tensors["blk.0.attn_v.weight"].numpy()
        for each in (EMBEDDERS / "bert", path)
    )
    np.testing.assert_allclose(after - before, 2 * b @ a, atol=1e-6)
