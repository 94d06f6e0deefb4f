"""What a conversion keeps, names and refuses when it is told nothing."""

import json

import gguf
import numpy as np
import pytest
from support import (
    CHATML,
    DEMO,
    FAMILIES,
    HF,
    as_stored,
    bpe_tokenizer,
    by_another,
    copied,
    edit_json,
    like,
    llama,
    lora_pairs,
    peft_folder,
    with_tensors,
    with_vocabulary,
    written,
)

import ggmlkit
from ggmlkit.conversion import recoding

TEMPLATE = "tokenizer.chat_template"


@pytest.fixture
def chatty(tmp_path):
    return llama(tokenizer=bpe_tokenizer(tmp_path / "tokenizer"))


def test_force_keeps_what_no_conversion_wrote(out):
    mine = out.with_name("m-00001-of-00009.gguf")
    mine.write_text("mine")
    ggmlkit.convert(llama(), out.with_name("m.gguf"), parts=2, force=True)
    assert b"mine" in [path.read_bytes() for path in out.parent.iterdir()]


def test_force_keeps_an_edited_modelfile_and_replaces_its_own(chatty, out):
    path, modelfile = out.with_suffix(".gguf"), out.with_name("Modelfile")
    written(chatty, out.with_name("first.gguf"), modelfile=True)
    written(chatty, path, modelfile=True, force=True)
    assert modelfile.read_text().startswith("FROM ./out.gguf")
    modelfile.write_text(edited := modelfile.read_text() + "SYSTEM mine\n")
    written(chatty, path, modelfile=True, force=True)
    assert modelfile.read_text() == edited
    assert out.with_name("Modelfile.new").read_text().startswith("FROM ./out.gguf")


def test_two_outputs_never_share_a_name(out):
    with pytest.raises(ggmlkit.UsageError, match="two outputs"):
        written(HF, out, "gguf", outtype="q4_0", calibrate="auto", save_imatrix=out)


def test_several_types_appear_together_or_not_at_all(out, monkeypatch):
    rows = recoding.Recoded.rows

    def failing(self, start, stop):
        if self._target.name == "q4_0":
            raise ggmlkit.Error("the second fails")
        return rows(self, start, stop)

    monkeypatch.setattr(recoding.Recoded, "rows", failing)
    with pytest.raises(ggmlkit.Error, match="the second fails"):
        ggmlkit.convert(HF, out.with_name("{type}.gguf"), outtype=["q8_0", "q4_0"])
    assert list(out.parent.iterdir()) == []


def test_the_modelfile_follows_the_keys_as_they_are_written(chatty, out):
    meta = {TEMPLATE: CHATML.replace("assistant", "pirate"), "general.sampling.temp": "0.25"}
    written(chatty, out.with_suffix(".gguf"), modelfile=True, meta=meta)
    text = out.with_name("Modelfile").read_text()
    assert "pirate" in text
    assert "PARAMETER temperature 0.25" in text


@pytest.mark.parametrize("branch", ["{% if tools %}T{% endif %}", "{{ enable_thinking }}"])
def test_the_modelfile_loses_neither_tools_nor_thinking(branch, chatty, out):
    written(chatty, out.with_suffix(".gguf"), modelfile=True, meta={TEMPLATE: branch + CHATML})
    assert "TEMPLATE" not in out.with_name("Modelfile").read_text()


@pytest.mark.parametrize("to", ["gguf", "hf"])
def test_a_fine_tune_has_its_own_name_and_lineage(to, tmp_path, out):
    base = copied(HF, tmp_path)
    (base / "README.md").write_text("---\nlicense: mit\nmodel_name: Base\n---\nThe best base.")
    pairs = lora_pairs({"model.layers.0.self_attn.q_proj": (128, 128)})
    written(base, out, to, lora=peft_folder(tmp_path / "pirate", pairs))
    said = (out / "README.md").read_text() if to == "hf" else str(as_stored(out).metadata)
    assert all(word in said.lower() for word in ("pirate", "example/base", "mit"))
    assert "The best base" not in said


def test_a_tied_matrix_that_an_adapter_saved_twice_stays_tied(tmp_path, out):
    new = np.random.default_rng(0).normal(size=(512, 64)).astype(np.float32)
    saved = {f"base_model.model.{name}.weight": new for name in ("model.embed_tokens", "lm_head")}
    pairs = lora_pairs({"model.layers.0.self_attn.q_proj": (64, 64)})
    adapter = peft_folder(
        tmp_path / "a", pairs | saved, modules_to_save=["embed_tokens", "lm_head"]
    )
    result = ggmlkit.load(written(llama(tied=True, tokenizer=None), out, "gguf", lora=adapter))
    assert "output.weight" not in result.tensors
    np.testing.assert_array_equal(result.tensors["token_embd.weight"].numpy(), new)


def test_removing_a_tensor_that_is_not_there_is_an_error():
    with pytest.raises(ggmlkit.UsageError, match=r"no tensor outptu\.weight.*like output\.weight"):
        llama().replace(tensors={"outptu.weight": None})


@pytest.mark.parametrize("config", [{}, {"norm_eps": 1e-3}])
def test_a_folder_keeps_its_tower(config, out):
    source = FAMILIES / "qwen3-vl"
    written(ggmlkit.load(source, config=config), out, "hf", outtype="f32")
    assert len(as_stored(out).tensors) == len(as_stored(source).tensors)
    alone = written(source, out.with_name("alone"), "hf", mmproj=False)
    assert not any("visual" in name for name in as_stored(alone).tensors)


def test_the_pooling_of_a_family_that_does_not_embed_is_not_dropped(tmp_path, out):
    folder = copied(FAMILIES / "qwen2", tmp_path)
    first = {"path": "", "type": "sentence_transformers.models.Transformer"}
    module = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    (folder / "modules.json").write_text(json.dumps([first, module]))
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling/config.json", pooling_mode_lasttoken=True)
    with pytest.raises(ggmlkit.UnsupportedError, match=r"pooling.*--lossy"):
        written(folder, out, "gguf")
    assert (written(folder, out, "hf", outtype="f32") / "1_Pooling/config.json").exists()


def test_qwen35_gets_the_matrices_that_every_runtime_knows(out):
    names = as_stored(written(FAMILIES / "qwen3.5", out, "gguf")).tensors
    assert {"blk.0.attn_qkv.weight", "blk.0.ssm_beta.weight"} <= names.keys()


def test_a_card_of_aliases_is_passed_over_quickly(tmp_path, out):
    folder = with_tensors("qwen3", tmp_path / "model", lambda tensors: None)
    lines = [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12)]
    header = "\n".join(["a0: &a0 lol", *lines, "tags: *a12", "license: mit"])
    (folder / "README.md").write_text(f"---\n{header}\n---\n")
    assert written(folder, out, "gguf").stat().st_size < 1e6


def test_check_fails_a_result_far_worse_than_its_type(out, monkeypatch):
    rows = recoding.Recoded.rows

    def mildly_wrong(self, start, stop):
        found = rows(self, start, stop)
        return found[::-1].copy() if "attn_q" in self._name else found

    assert ggmlkit.convert(DEMO, out, to="gguf", outtype="q6_k", check=True).check.passed
    monkeypatch.setattr(recoding.Recoded, "rows", mildly_wrong)
    options = {"outtype": "q6_k", "check": True, "force": True, "lossy": True}
    assert not ggmlkit.convert(DEMO, out, to="gguf", **options).check.passed


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML.replace("im_start", "start_header_id"), "<|start_header_id|>"),
        ("{{ bos_token }}" + CHATML, "doubled"),
    ],
)
def test_verify_finds_foreign_marks_and_a_doubled_bos(template, cause, chatty, out):
    keys = {TEMPLATE: template, "tokenizer.ggml.bos_token_id": np.uint32(1)}
    assert any(
        cause in remark
        for remark in ggmlkit.verify(by_another(written(chatty, out, "gguf"), **keys))
    )


@pytest.mark.parametrize(
    ("key", "value", "field"),
    [
        ("pre", "qwen2", "splits"),
        ("add_eos_token", np.True_, "add_eos"),
        ("padding_token_id", np.uint32(7), "pad"),
    ],
)
def test_diff_sees_each_field_of_a_vocabulary(key, value, field, chatty, out):
    path = written(chatty, out, "gguf")
    found = ggmlkit.diff(path, by_another(path, **{f"tokenizer.ggml.{key}": value}))
    assert field in found["vocabulary"]
    assert (found["same"], found["verdict"]) == (False, "they differ in their vocabulary")
    assert ggmlkit.diff(path, path)["same"]


def test_a_key_outside_the_architectures_name_counts(out):
    path = by_another(
        written(like("qwen3"), out, "gguf"), **{"fork.attention.scale": np.float32(2)}
    )
    with pytest.raises(ggmlkit.UnsupportedError, match=r"--ignore-key fork\.attention\.scale"):
        ggmlkit.Model(ggmlkit.load(path))
    assert ggmlkit.Model(ggmlkit.load(path, ignore_keys="fork.attention.scale")).logits([1]).size


@pytest.mark.parametrize("add_bos", [False, True])
def test_a_gguf_says_whether_bos_is_added(add_bos, out):
    fields = gguf.GGUFReader(written(with_vocabulary(llama(), add_bos=add_bos), out, "gguf")).fields
    assert fields["tokenizer.ggml.add_bos_token"].contents() == add_bos


def test_an_adapters_changes_to_a_tower_are_merged_in_a_folder(tmp_path, out):
    source = as_stored(FAMILIES / "qwen3-vl").tensors
    names = [
        next(name for name in source if name.endswith(end))
        for end in ("attn.qkv.weight", "q_proj.weight")
    ]
    pairs = lora_pairs({name.removesuffix(".weight"): source[name].shape for name in names})
    adapter = peft_folder(tmp_path / "adapter", pairs)
    merged = as_stored(written(FAMILIES / "qwen3-vl", out, "hf", lora=adapter)).tensors[names[0]]
    down, up, *_ = pairs.values()
    assert merged.type == source[names[0]].type
    np.testing.assert_allclose(merged.numpy(), source[names[0]].numpy() + 2 * up @ down, rtol=2**-8)
