import json
import struct

import numpy as np
import pytest
from support import edit_json, rank_list, ranks, save, whisper, written

import ggmlkit


@pytest.fixture
def tokenizer(tmp_path):
    return rank_list(tmp_path / "tokens")


def same_values(ours, theirs):
    return all(
        np.array_equal(tensor.numpy(), theirs.tensors[name].numpy())
        for name, tensor in ours.tensors.items()
    )


@pytest.mark.parametrize(
    ("outtype", "file_type"), [("f16", 1), ("q5_0", 2008), ("q8_0", 2007), (None, 1)]
)
@pytest.mark.parametrize("mels", [80, 128])
def test_the_header_and_types_are_whisper_cpps(outtype, file_type, mels, tokenizer, out):
    data = written(whisper(tokenizer, mel_count=mels), out, "ggml", outtype=outtype).read_bytes()
    assert struct.unpack_from("<4s13i", data) == (
        b"lmgg",
        700,
        24,
        32,
        2,
        2,
        32,
        32,
        2,
        1,
        mels,
        file_type,
        mels,
        201,
    )
    assert struct.unpack_from("<i", data, 56 + 4 * mels * 201) == (512,)
    assert struct.pack("<5I", 2, 18, 0, 1, 32) + b"encoder.conv1.bias" in data
    checkpoint = ggmlkit.load(out)
    assert ggmlkit.verify(checkpoint) == []
    assert b"".join(struct.pack("<I", len(token)) + token for token in ranks()) in data
    names = (
        "encoder.conv1.weight",
        "decoder.positional_embedding",
        "encoder.blocks.1.mlp.0.weight",
    )
    assert [checkpoint.tensors[name].type for name in names] == ["f16", "f32", outtype or "f16"]


def test_f32_is_never_the_default_since_whisper_cpp_aborts_on_it(tokenizer, out):
    wide = ggmlkit.convert(whisper(tokenizer), out, to="ggml", outtype="f32")
    assert {tensor.type for tensor in wide.tensors} == {"f32"}
    assert "aborts" in wide.warnings[0]
    assert ggmlkit.inspect(written(out, out.with_name("default"), "ggml"))["types"].keys() == {
        "f16",
        "f32",
    }


def test_sizes_come_from_the_tensors_and_the_way_back_keeps_them(tokenizer, out):
    source = whisper(tokenizer)
    folder = written(written(source, out, "ggml"), out.with_name("folder"), "hf")
    assert json.loads((folder / "config.json").read_text())["encoder_layers"] == 2
    edit_json(folder / "config.json", max_length=20, max_target_positions=448)
    assert ggmlkit.load(folder).config == source.config
    assert same_values(source, ggmlkit.load(folder))
    assert written(folder, out.with_name("again"), "ggml").read_bytes() == out.read_bytes()


def test_openais_checkpoint_converts_with_its_tokenizer(tokenizer, out, cli):
    source, path = whisper(tokenizer), out.with_suffix(".pt")
    dims = {"n_audio_head": 2, "n_audio_layer": 2, "n_text_head": 2, "n_text_layer": 1}
    save(path, {"dims": dims, "model_state_dict": source.tensors})
    assert "--tokenizer" in cli("convert", path, out, "--to", "ggml", status=1).err
    cli("convert", path, out, "--to", "ggml", "--tokenizer", tokenizer)
    assert out.read_bytes() == written(source, out.with_name("direct"), "ggml").read_bytes()


def test_blocks_of_the_first_quantisation_version_are_upgraded_exactly(tokenizer, out):
    data = written(whisper(tokenizer), out, "ggml", outtype="q5_0").read_bytes()
    old = out.with_name("old")
    # The same sizes, in another order of nibbles.
    old.write_bytes(data[:44] + struct.pack("<i", 8) + data[48:])
    upgraded = written(old, out.with_name("new"), "ggml")
    assert upgraded.read_bytes()[44:48] == struct.pack("<i", 2008)
    assert same_values(ggmlkit.load(old), ggmlkit.load(upgraded))
    assert not same_values(ggmlkit.load(old), ggmlkit.load(out))


def test_a_missing_tensor_is_named_and_eval_points_to_whisper_cpp(tokenizer, out, cli):
    data = written(whisper(tokenizer), out, "ggml").read_bytes()
    assert "speech model" in cli("eval", out, status=1).err
    (cut := out.with_name("cut")).write_bytes(data[: data.index(b"decoder.ln.bias") - 16])
    assert "lacks decoder.ln.bias" in cli("inspect", cut, "--verify", status=1).err
