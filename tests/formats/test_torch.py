import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
from support import (
    FIXTURES,
    LLAMA3_SCALING,
    META,
    copied,
    edit_json,
    llama,
    logit_error,
    logits_of,
    rank_list,
    save,
    written,
)

import ggmlkit
from ggmlkit.translation.native import meta_layout

EXPECTED = np.load(FIXTURES / "expected" / "torch.npz")


def archive(path, data):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", data)
    return path


@pytest.mark.parametrize("name", sorted({key.partition("/")[0] for key in EXPECTED}))
def test_tensors_have_the_values_that_torch_loads(name):
    tensors = ggmlkit.load(FIXTURES / "torch" / name).tensors
    wanted = {
        key.partition("/")[2]: EXPECTED[key] for key in EXPECTED if key.startswith(f"{name}/")
    }
    assert len(tensors) >= len(wanted)
    for key, values in wanted.items():
        tensor = tensors[key] if len(tensors) > 1 else next(iter(tensors.values()))
        np.testing.assert_array_equal(tensor.numpy().astype(np.float64), values, strict=True)


def test_a_whole_module_has_its_class_named():
    checkpoint = ggmlkit.load(FIXTURES / "torch" / "whole-module.pt")
    assert "torch.nn.modules" in checkpoint.notes[0]


class Payload:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_nothing_that_a_pickle_names_is_called(protocol, out):
    trace = out.with_name("trace")
    calls = [Payload(os.mkdir, (str(trace),)), Payload(eval, (f"open({str(trace)!r}, 'w')",))]
    checkpoint = ggmlkit.load(archive(out, pickle.dumps(calls, protocol)))
    assert not trace.exists()
    assert "mkdir" in checkpoint.notes[0]
    assert "eval" in checkpoint.notes[0]


def test_nothing_that_a_pickle_names_is_imported(out):
    assert "this.s" in ggmlkit.load(archive(out, b"cthis\ns\n.")).notes[0]
    assert "this" not in sys.modules


def test_a_pickle_that_nests_or_multiplies_without_bound_is_refused(out):
    laughs = [0]
    for _ in range(40):
        laughs = [laughs] * 8
    for data in (pickle.dumps(laughs), b"]" * 50000 + b"a" * 49999 + b"."):
        with pytest.raises(ggmlkit.DamagedError, match="nests over"):
            ggmlkit.load(archive(out.with_name(str(len(data))), data))


def test_a_zip_bomb_is_refused_before_it_is_inflated(out):
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("archive/data.pkl", b"}.")
        file.filelist[0].file_size = 1 << 31
    with pytest.raises(ggmlkit.DamagedError, match="claim to inflate"):
        ggmlkit.load(out)


def test_metas_shards_open_from_any_piece():
    for path in (META, META / "consolidated.01.pth", META / "params.json"):
        assert logit_error(path, "meta") < 1e-3


def test_a_missing_shard_is_named(tmp_path):
    (copied(META, tmp_path) / "consolidated.01.pth").unlink()
    with pytest.raises(ggmlkit.DamagedError, match=r"consolidated\.01\.pth is missing"):
        ggmlkit.load(tmp_path / "meta")


@pytest.mark.parametrize(("generation", "shard_shape"), [(2, (512, 16)), (3, (192, 64))])
def test_the_embedding_may_be_split_on_either_axis(generation, shard_shape, out, tmp_path):
    source = llama(tokenizer=rank_list(tmp_path), **LLAMA3_SCALING) if generation == 3 else llama()
    written(source, out, "torch", parts=4)
    alone = ggmlkit.load(copied(out / "consolidated.02.pth", tmp_path))
    assert alone.tensors["tok_embeddings.weight"].shape == shard_shape
    assert ggmlkit.load(out).config == source.config
    np.testing.assert_array_equal(logits_of(out), logits_of(source))


def test_llama_3_1s_params_imply_its_scaling_and_context(out):
    edit_json(written(llama(**LLAMA3_SCALING), out, "torch") / "params.json", max_seq_len=None)
    assert json.loads((out / "params.json").read_text())["use_scaled_rope"] is True
    checkpoint = ggmlkit.load(out)
    assert (checkpoint.config["rope_factor"], checkpoint.config["context_length"]) == (8, 131072)
    assert any("assumed rope_factor" in note for note in checkpoint.notes)


@pytest.mark.parametrize("holder", [None, "model", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module._orig_mod."])
def test_wrappers_buffers_and_optimiser_state_are_set_aside(holder, prefix, out):
    source = llama()
    shard = written(source, out, "torch") / "consolidated.00.pth"
    weights = {
        prefix + name: tensor for name, tensor in meta_layout.META.give(source.tensors).items()
    }
    weights[prefix + "rope.freqs"] = ggmlkit.Tensor.of(np.ones(8))

    def wrapped():
        return {
            holder: weights,
            "optimizer": {"state": {0: {"exp_avg": weights[prefix + "rope.freqs"]}}},
        }

    save(shard, wrapped() if holder else weights)
    np.testing.assert_array_equal(logits_of(out), logits_of(source))
    del weights[prefix + "layers.1.feed_forward.w3.weight"]
    save(shard, wrapped() if holder else weights)
    with pytest.raises(ggmlkit.DamagedError, match=r"lacks blk\.1\.ffn_up"):
        ggmlkit.load(out)


def test_a_training_checkpoint_is_one_file_that_stores_tied_weights_once(out):
    source = llama(tied=True)
    path = written(source, out.with_suffix(".pt"))
    assert ggmlkit.load(path).tensors.keys() == source.tensors.keys()
    assert len([name for name in zipfile.ZipFile(path).namelist() if "/data/" in name]) == len(
        source.tensors
    )
    assert zipfile.ZipFile(path).testzip() is None


def test_a_bare_state_dict_is_copied_whole(out):
    source = ggmlkit.load(FIXTURES / "torch" / "dtypes.pt")
    for to in ("torch", "hf"):
        result = ggmlkit.load(written(source, out.with_name(to), to))
        assert result.tensors.keys() == source.tensors.keys()
        assert all(
            tensor.same_bytes(source.tensors[name]) for name, tensor in result.tensors.items()
        )


def test_a_pickle_cannot_copy_one_string_without_bound(out):
    text = b"X" + (60_000).to_bytes(4, "little") + b"a" * 60_000 + b"q\0"
    data = b"c_codecs\nencode\nq\1" + text + b"h\1h\0N\x86R" * 10_000 + b"."
    with pytest.raises(ggmlkit.DamagedError, match="malformed"):
        ggmlkit.load(archive(out, data))


def test_names_that_collide_stay_short(out):
    one = ggmlkit.Tensor.of([1.0])
    tensors = ggmlkit.load(save(out, {"k" * 2000: dict.fromkeys(range(3000), one)})).tensors
    assert len(tensors) == 3000
    assert max(map(len, tensors)) < 1100


def test_a_repacked_archive_is_still_a_model_that_no_dump_replaces(cli, out):
    with zipfile.ZipFile(out, "w") as file:
        file.writestr("archive/data/0", bytes(1000))
        file.writestr("archive/data.pkl", b"}.")
    assert (
        "never overwritten"
        in cli("inspect", META, "--tensor", "output_norm", "--dump", out, status=1).err
    )
