"""--metadata, --key, --hash and --memory, and --remove-meta."""

import hashlib
import json

import gguf
import numpy as np
import pytest
from support import (
    DEMO,
    FAMILIES,
    FIXTURES,
    HF,
    META,
    NANOCHAT,
    WISP,
    by_another,
    llama,
    save,
    written,
)

import ggmlkit


@pytest.fixture
def model(out):
    return written(llama(), out, "gguf", meta={"general.name": "a\x1b[2Jb", "my.list": "[1.5, 2]"})


def test_every_key_is_as_the_gguf_package_reads_it(model, cli):
    fields = {
        key: field
        for key, field in gguf.GGUFReader(model).fields.items()
        if not key.startswith("GGUF.")
    }
    ours = cli("inspect", model, "--metadata", "--json").json["metadata"]
    assert list(ours) == list(fields)
    assert all(ours[key] == pytest.approx(field.contents()) for key, field in fields.items())
    shown = cli("inspect", model, "--metadata")
    assert "llama.block_count uint32 2" in shown.prose
    assert 'tokenizer.ggml.tokens string[512] ["<unk>", "<s>",' in shown.prose
    assert "\x1b" not in shown.out and max(map(len, shown.out.splitlines())) < 200


@pytest.mark.parametrize(
    ("path", "key", "value"),
    [
        (HF, "model_type", "llama"),
        (HF, "generation_config.json/bos_token_id", 1),
        (META, "n_heads", 4),
        (DEMO, "multiple_of", 256),
        (WISP, "feed_forward_length", 172),
        (NANOCHAT, "model_config/vocab_size", 521),
        (FAMILIES / "qwen3", "rope_parameters/rope_type", "default"),
        (HF, "__metadata__/format", "pt"),
    ],
)
def test_other_formats_have_keys_too(path, key, value, cli):
    assert ggmlkit.inspect(path, metadata=True)["metadata"][key] == value
    assert cli("inspect", path, "--key", key, "--json").json == value


@pytest.mark.parametrize("path", sorted((FIXTURES / "torch").iterdir()), ids=lambda path: path.name)
def test_any_pickles_plain_values_can_be_listed(path):
    values = ggmlkit.inspect(path, metadata=True)["metadata"]
    assert json.loads(json.dumps(values)).keys() == values.keys()


def test_a_pickles_values_stand_beside_its_tensors(tmp_path):
    path = save(
        tmp_path / "a.pt",
        {"step": 7, "args": {"lr": 0.5, "name": "x"}, "w": ggmlkit.Tensor.of([1.0])},
    )
    assert ggmlkit.inspect(path, metadata=True)["metadata"] == {
        "step": 7,
        "args/lr": 0.5,
        "args/name": "x",
    }


def test_one_value_comes_exactly_and_alone(model, cli):
    template = "{# é\r\n #}\t{{ messages }}\n\n"
    path = written(model, model.with_suffix(".gguf"), meta={"tokenizer.chat_template": template})
    assert cli("inspect", path, "--key", "tokenizer.chat_template") == (template, "")
    assert cli("inspect", path, "--key", "my.list").out == "[1.5, 2.0]\n"
    assert "llama.block_count" in cli("inspect", path, "--key", "block_count", status=1).err
    cli("inspect", path, "--key", "my.list", "--verify", status=2)


def test_hashes_are_of_the_stored_bytes(model, cli):
    report, tensors = ggmlkit.inspect(model, hash=True), gguf.GGUFReader(model).tensors
    assert [entry["sha256"] for entry in report["tensors"]] == [
        hashlib.sha256(t.data).hexdigest() for t in tensors
    ]
    assert (
        report["sha256"] == hashlib.sha256(b"".join(t.data.tobytes() for t in tensors)).hexdigest()
    )
    assert report["sha256"] in cli("inspect", model, "--hash").out
    stored = {}
    for shard in HF.glob("*.safetensors"):
        data = shard.read_bytes()
        size = int.from_bytes(data[:8], "little")
        spans = {
            name: entry.get("data_offsets", [0])
            for name, entry in json.loads(data[8 : 8 + size]).items()
        }
        stored |= {
            name: hashlib.sha256(data[8 + size :][slice(*span)]).hexdigest()
            for name, span in spans.items()
        }
    assert all(
        entry["sha256"] == stored[entry["source_name"]]
        for entry in ggmlkit.inspect(HF, hash=True)["tensors"]
    )


def test_memory(model, cli):
    """`make peers` compares every family with what llama.cpp allocates."""
    report = cli("inspect", model, "--memory", "-c", 1000, "--json").json
    assert report["memory"] == {
        "weights": report["bytes"],
        "kv_cache": 2 * 2 * 32 * 2 * 1024,
        "context": 1000,
    }
    assert "at a context of 256" in cli("inspect", model, "--memory").prose
    cli("inspect", model, "-c", 9, status=2)
    keys = {
        key.replace("llama", "new"): value for key, value in ggmlkit.load(model).metadata.items()
    }
    unknown = ggmlkit.inspect(
        by_another(model, **keys | {"general.architecture": "new"}), memory=True, context=1000
    )
    assert unknown["memory"] == report["memory"] and "assumes" in unknown["notes"][-1]
    recurrent = by_another(
        model, **keys | {"general.architecture": "new", "new.ssm.state_size": np.uint32(4)}
    )
    with pytest.raises(ggmlkit.UnsupportedError, match="what cache"):
        ggmlkit.inspect(recurrent, memory=True)


def test_keys_are_removed_before_others_are_set(model):
    out = model.with_suffix(".gguf")
    written(model, out, remove_meta=["my.*", "general.name"], meta={"my.list": "text"})
    before, after = (ggmlkit.inspect(each, metadata=True)["metadata"] for each in (model, out))
    assert after == {key: value for key, value in before.items() if key != "general.name"} | {
        "my.list": "text"
    }


@pytest.mark.parametrize("source", ["llama", "qwen3", "folder"])
@pytest.mark.parametrize(
    "glob", ["*.block_count", "*.rope.freq_base", "*epsilon", "general.arch*", "*", "nothing"]
)
def test_a_removal_that_changes_the_model_is_refused(source, glob, out, cli):
    model = llama(rope_base=5e5) if source == "llama" else FAMILIES / "qwen3"
    path = model if source == "folder" else written(model, out, "gguf")
    cli(
        "convert",
        path,
        out.with_suffix(".gguf"),
        "--remove-meta",
        glob,
        "--set",
        "rope_base=5e5",
        status=1,
    )
    assert not out.with_suffix(".gguf").exists()


def test_lossy_allows_it_and_other_formats_have_no_keys(model, cli):
    arguments = ["convert", model, model.with_suffix(".gguf"), "--remove-meta", "tokenizer.*"]
    cli(*arguments, status=1)
    assert "may behave otherwise" in cli(*arguments, "--lossy").err
    cli("convert", model, model.with_name("hf"), "--to", "hf", "--remove-meta", "my.*", status=2)
