"""Folders as they really are, and what a copy keeps. The logits are transformers'."""

import json
import struct

import numpy as np
import pytest
from support import (
    FAMILIES,
    HF,
    TUNES,
    as_stored,
    copied,
    edit_json,
    family_logit_error,
    logit_error,
    with_files,
    written,
)

import ggmlkit

EMBEDDING = "model.embed_tokens.weight"


def edited(folder, change, name="model.safetensors"):
    tensors = dict(as_stored(FAMILIES / "qwen3").tensors)
    change(tensors)
    with_files(
        folder, tensors, name, config=json.loads((FAMILIES / "qwen3" / "config.json").read_text())
    )
    return tensors


def raw_safetensors(path, dtype, size, **metadata):
    header = json.dumps(
        {
            "w": {"dtype": dtype, "shape": [2, 8], "data_offsets": [0, size]},
            "__metadata__": metadata,
        }
    )
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(size))
    return path


def test_a_whole_file_comes_before_an_index_whose_shards_are_gone(tmp_path):
    folder = written(HF, tmp_path / "whole", "hf")
    copied(HF / "model.safetensors.index.json", folder)
    assert logit_error(folder, "hf") < 1e-3
    assert any("index.json" in note for note in ggmlkit.load(folder).notes)


def test_ids_that_were_saved_with_a_decimal_point(tmp_path):
    folder = copied(HF, tmp_path)
    edit_json(folder / "generation_config.json", bos_token_id=1.0, eos_token_id=[2.0, 7.0])
    assert ggmlkit.load(folder).vocabulary.stops == (7,)


def test_a_tied_weight_under_the_other_name(tmp_path):
    edited(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(EMBEDDING)}))
    assert family_logit_error(tmp_path, "qwen3") < 1e-4


def test_a_tied_weight_that_only_the_index_has_twice(tmp_path):
    names = [
        *edited(tmp_path, lambda tensors: None, shard := "model-00001-of-00001.safetensors"),
        "lm_head.weight",
    ]
    edit_json(tmp_path / "model.safetensors.index.json", weight_map=dict.fromkeys(names, shard))
    assert family_logit_error(tmp_path, "qwen3") < 1e-4


@pytest.mark.parametrize("name", [EMBEDDING, "model.layers.0.mlp.up_proj.weight"])
def test_an_empty_tensor_is_named(name, tmp_path):
    edited(tmp_path, lambda tensors: tensors.update({name: np.zeros(0)}))
    with pytest.raises(ggmlkit.DamagedError, match=name):
        ggmlkit.load(tmp_path, canonical=True)


def test_a_name_with_one_wrong_letter_is_damage(tmp_path):
    edited(
        tmp_path,
        lambda tensors: tensors.update({"model.norm.weigxt": tensors.pop("model.norm.weight")}),
    )
    with pytest.raises(ggmlkit.DamagedError, match=r"lacks model\.norm\.weight"):
        ggmlkit.verify(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "size"), [("F4", 8), ("F6_E2M3", 12), ("F8_E4M3FNUZ", 16), ("F3_NEW", 6)]
)
def test_new_dtypes_are_listed_and_the_known_ones_copied(dtype, size, tmp_path, out):
    path = raw_safetensors(tmp_path / "w.safetensors", dtype, size, note="step 7")
    assert ggmlkit.inspect(path)["bytes"] == size
    if "NEW" in dtype:
        with pytest.raises(ggmlkit.UnsupportedError, match="f3_new"):
            written(path, out, "hf")
    else:
        data = (written(path, out, "hf") / "model.safetensors").read_bytes()
        assert f'"{dtype}"'.encode() in data and b'"note":"step 7"' in data


def test_a_copy_keeps_the_dtype_and_the_side_files_but_no_other_weights(tmp_path, out):
    folder, kept = (
        copied(TUNES / "fp8-row", tmp_path),
        ["LICENSE", "README.md", "modeling.py", "preprocessor_config.json"],
    )
    edit_json(folder / "config.json", dtype="bfloat16")
    for name in [*kept, "model.onnx", "flax_model.msgpack.index.json", ".hidden.json"]:
        (folder / name).write_text("{}")
    assert {path.name for path in written(folder, out, "hf").iterdir()} == {
        *kept,
        "config.json",
        "model.safetensors",
    }
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "key", ["use_qk_norm", "moe", "llama_4_scaling", "quantization", "attention_chunk_size"]
)
def test_a_key_of_params_json_that_is_not_computed_is_refused(key, out):
    edit_json(written(HF, out, "torch") / "params.json", **{key: {"a": 1}})
    with pytest.raises(ggmlkit.UnsupportedError, match=key):
        ggmlkit.Model(ggmlkit.load(out))


def test_yarn_and_a_list_of_windows_in_params_json(out):
    yarn = {
        "factor": 4,
        "original_max_position_embeddings": 32,
        "beta": 16,
        "alpha": 1,
        "apply_scale": False,
    }
    edit_json(written(HF, out, "torch") / "params.json", yarn=yarn, sliding_window=[None, 8])
    wanted = {
        "rope_scaling": "yarn",
        "rope_factor": 4,
        "rope_beta_fast": 16,
        "rope_attention_factor": 1,
    }
    assert (
        ggmlkit.load(out).config.items()
        >= (wanted | {"sliding_layers": (False, True, False)}).items()
    )
