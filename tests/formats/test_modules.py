"""sentence-transformers' folders, in their several layouts."""

import json
import shutil

import numpy as np
import pytest
from support import EMBEDDERS, copied, edit_json, embedder_error, written

import ggmlkit

EXACT = 2e-4


def edit_modules(folder, change):
    modules = json.loads((folder / "modules.json").read_text())
    change(modules)
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.fixture
def bert(tmp_path):
    return copied(EMBEDDERS / "bert", tmp_path)


def test_the_first_layout(bert, out):
    """The model lies in a folder of its own, with a vocab.txt, and poolings are flags."""
    vocabulary = json.loads((bert / "tokenizer.json").read_text())["model"]["vocab"]
    (bert / "tokenizer.json").unlink()
    below = bert / "0_Transformer"
    below.mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.move(bert / name, below)
    for name in ("tokenizer_config.json", "sentence_bert_config.json", "2_Normalize"):
        shutil.move(bert / name, bert.parent)
    words = sorted(vocabulary, key=vocabulary.get)
    (below / "vocab.txt").write_text("\n".join(words) + "\n", "utf-8")
    edit_json(below / "sentence_bert_config.json", max_seq_length=40)
    flags = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}
    (bert / "1_Pooling" / "config.json").write_text(json.dumps(flags))
    edit_modules(bert, lambda modules: modules[0].update(path=below.name))
    assert embedder_error(bert, "bert") < EXACT
    assert embedder_error(written(bert, out, "hf"), "bert") < EXACT
    assert embedder_error(written(bert, out.with_suffix(".gguf"), outtype="f32"), "bert") < EXACT


def test_a_language_model_that_its_card_calls_a_reranker(tmp_path):
    folder = copied(EMBEDDERS / "qwen3-reranker", tmp_path)
    (folder / "modules.json").unlink()
    assert ggmlkit.load(folder).architecture == "qwen3"
    (folder / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids |= {"yes": ids.pop("["), "no": ids.pop("]")}
    edit_json(folder / "tokenizer.json", model=tokenizer["model"])
    tensors = ggmlkit.load(folder).tensors
    wanted = tensors["token_embd.weight"].numpy()[[ids["yes"], ids["no"]]]
    np.testing.assert_array_equal(tensors["cls.output.weight"].numpy(), wanted)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m[2].update(type="sentence_transformers.models.LayerNorm"), "module LayerNorm"),
        (lambda m: m[1].update(type="my_code.Pooling"), "module my_code.Pooling"),
        (lambda m: m.append(m.pop(1)), "Transformer, Normalize, Pooling"),
        (lambda m: m[1].update(path="../1_Pooling"), "outside its own"),
        (lambda m: m[1].update(path="gone"), "gone"),
    ],
)
def test_modules_that_cannot_be_run(bert, out, change, cause):
    edit_modules(bert, change)
    with pytest.raises(ggmlkit.Error, match=cause):
        ggmlkit.Model(ggmlkit.load(bert)).embed(["a"])
    with pytest.raises(ggmlkit.Error):
        ggmlkit.convert(bert, out.with_suffix(".gguf"))


@pytest.mark.parametrize(
    ("sample", "file", "changes", "cause"),
    [
        ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("bert", "1_Pooling/config.json", {"layers": [1, 2]}, "layers"),
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert-dense", "2_Dense/config.json", {"activation_function": "my.Tanh"}, "my.Tanh"),
        ("bert-dense", "2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("bert-reranker", "config.json", {"id2label": dict.fromkeys("012", "")}, "3 classes"),
    ],
)
def test_no_setting_is_ignored(sample, file, changes, cause, tmp_path):
    folder = copied(EMBEDDERS / sample, tmp_path)
    edit_json(folder / file, **changes)
    with pytest.raises(ggmlkit.Error, match=cause):
        ggmlkit.Model(ggmlkit.load(folder))


def test_a_dense_module_without_its_weights(tmp_path):
    folder = copied(EMBEDDERS / "bert-dense", tmp_path)
    (folder / "2_Dense" / "model.safetensors").unlink()
    with pytest.raises(ggmlkit.Error, match="2_Dense lacks its model"):
        ggmlkit.load(folder)


def test_a_limit_and_the_side_that_is_cut_survive_a_gguf(bert, out):
    edit_json(bert / "sentence_bert_config.json", max_seq_length=6)
    edit_json(bert / "tokenizer_config.json", truncation_side="left")
    path = written(bert, out.with_suffix(".gguf"), outtype="f32")
    for each in (bert, path, written(path, out, "hf")):
        cut, end = ggmlkit.Model(ggmlkit.load(each)).embed(["a b c d e f", "c d e f"])
        np.testing.assert_allclose(cut, end, atol=1e-6)
