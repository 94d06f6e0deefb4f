import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import (
    HF,
    LLAMA3_SCALING,
    META,
    copied,
    edit_json,
    llama,
    logit_error,
    logits_of,
    symlink,
    written,
)

import ggmlkit
from ggmlkit.formats.hub import files as hub_files

INDEX = "model.safetensors.index.json"
SCALING = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.fixture
def folder(tmp_path):
    return copied(HF, tmp_path)


@pytest.mark.parametrize("piece", ["", "config.json", INDEX, "model-00002-of-00002.safetensors"])
def test_a_folder_opens_from_any_piece_with_transformers_logits(piece):
    assert logit_error(HF / piece, "hf") < 1e-3


def test_the_index_is_followed_whatever_else_is_there(folder, out):
    shutil.copy(
        written(llama(), out, "hf") / "model.safetensors", folder / "consolidated.safetensors"
    )
    shutil.copy(out / "model.safetensors", folder / "pytorch_model.bin")
    assert logit_error(folder, "hf") < 1e-3


def test_a_hub_cache_of_symbolic_links_opens(tmp_path):
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    for number, path in enumerate(HF.iterdir()):
        symlink(snapshot / path.name, shutil.copy(path, tmp_path / f"blob{number}"))
    checkpoint = ggmlkit.load(snapshot)
    assert checkpoint.vocabulary
    assert logit_error(checkpoint, "hf") < 1e-3


@pytest.mark.parametrize(
    "name", ["../model.safetensors", "/etc/hostname", "..\\x", "C:\\x", "a/../../x", "a\0b"]
)
def test_an_index_cannot_lead_outside_its_folder(name, folder):
    edit_json(folder / INDEX, weight_map={"lm_head.weight": name})
    with pytest.raises(ggmlkit.DamagedError, match="not a file of its folder"):
        ggmlkit.load(folder)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000, **SCALING}},
        {
            "rope_parameters": None,
            "rope_theta": 500000,
            "rope_scaling": {"rope_type": "llama3", **SCALING},
        },
        {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": {"type": "llama3", **SCALING}},
    ],
)
def test_rope_settings_are_read_in_either_spelling_and_written_in_both(spelling, folder, out):
    edit_json(folder / "config.json", **spelling)
    assert ggmlkit.load(folder).config.items() >= LLAMA3_SCALING.items()
    config = json.loads(
        (
            written(ggmlkit.load(folder, config={"norm_eps": 1e-4}), out, "hf") / "config.json"
        ).read_text()
    )
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500000
    assert all(
        config[key].items() >= SCALING.items() for key in ("rope_scaling", "rope_parameters")
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}, "rope_parameters": None}, "dynamic"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "a part of each head"),
        ({"model_type": "olmo"}, "olmo"),
        ({"num_hidden_layers": 2}, r"model\.layers\.2"),
    ],
)
def test_a_look_alike_is_listed_but_never_run_or_translated(change, cause, folder, out):
    edit_json(folder / "config.json", **change)
    checkpoint = ggmlkit.load(folder)
    assert len(checkpoint.tensors) == 30
    with pytest.raises(ggmlkit.UnsupportedError, match=cause):
        ggmlkit.Model(checkpoint)
    with pytest.raises(ggmlkit.UnsupportedError, match=cause):
        ggmlkit.convert(checkpoint, out, to="gguf", lossy=True)
    copy = ggmlkit.load(written(checkpoint, out, "hf")).tensors
    assert all(tensor.same_bytes(copy[name]) for name, tensor in checkpoint.tensors.items())


def test_a_bias_is_never_ignored(out):
    biased = llama().replace(tensors={"blk.0.attn_q.bias": np.ones(64)})
    with pytest.raises(ggmlkit.UnsupportedError, match=r"attn_q\.bias"):
        ggmlkit.Model(biased)
    with pytest.raises(ggmlkit.UnsupportedError, match=r"attn_q\.bias"):
        ggmlkit.convert(biased, out, to="hf")


def test_a_wrong_vocab_size_yields_to_the_tensors(folder):
    edit_json(folder / "config.json", vocab_size=-1)
    checkpoint = ggmlkit.load(folder)
    assert checkpoint.config["vocab_size"] == 512
    assert any("vocab_size -1" in note for note in checkpoint.notes)


def test_an_untied_config_without_an_output_matrix_is_damage(out):
    edit_json(written(llama(tied=True), out, "hf") / "config.json", tie_word_embeddings=False)
    with pytest.raises(ggmlkit.DamagedError, match="lm_head"):
        ggmlkit.load(out)


def test_shards_are_written_with_their_index(out):
    written(llama(), out, "hf", parts=3)
    assert len(set(json.loads((out / INDEX).read_text())["weight_map"].values())) == 3
    np.testing.assert_array_equal(logits_of(out), logits_of(llama()))


REPOSITORY = [
    "README.md",
    "config.json",
    "model.safetensors",
    "onnx/model.onnx",
    "pytorch_model.bin",
    "tokenizer.json",
]
ADAPTER = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "additional_chat_templates/rag.jinja",
]
QUANTS = ["a-q4.gguf", "a-q8-00001-of-00002.gguf", "a-q8-00002-of-00002.gguf", "config.json"]


@pytest.mark.parametrize(
    ("files", "wanted", "fetched"),
    [
        (REPOSITORY, "", {"README.md", "config.json", "model.safetensors", "tokenizer.json"}),
        ([*ADAPTER, "training_args.bin"], "", {*ADAPTER}),
        (
            [f"checkpoint-{step}/{name}" for step in (90, 100) for name in ADAPTER],
            "",
            {f"checkpoint-100/{name}" for name in ADAPTER},
        ),
        (QUANTS, QUANTS[0], {QUANTS[0]}),
        (QUANTS, QUANTS[2], {*QUANTS[1:3]}),
        (QUANTS[1:], "", {*QUANTS[1:3]}),
    ],
)
def test_only_the_needed_files_of_a_repository_are_fetched(files, wanted, fetched):
    assert set(hub_files.needed(files, hub_files.choose("hf:a/b", files, wanted))) == fetched


def test_several_ggufs_are_listed_for_a_choice():
    with pytest.raises(ggmlkit.Error, match=r"a-q4\.gguf, a-q8-00001"):
        hub_files.choose("hf:a/b", QUANTS, "")


def test_layers_are_listed_in_their_own_order_whatever_the_files(out):
    source = llama(layer_count=12)
    written(replace(source, tensors=dict(sorted(source.tensors.items()))), out, "hf")
    assert list(ggmlkit.load(out).tensors) == list(source.tensors)


def test_absent_keys_get_transformers_defaults(folder):
    edit_json(folder / "config.json", model_type="mistral", rope_parameters=None, rms_norm_eps=None)
    checkpoint = ggmlkit.load(folder)
    assert (
        checkpoint.config.items()
        >= {"sliding_window": 4096, "rope_base": 10000, "norm_eps": 1e-6}.items()
    )
    assert [note.split()[1] for note in checkpoint.notes] == ["norm_eps", "rope_base"]


def test_the_latest_nanochat_step_of_a_repository_is_chosen():
    files = [
        "meta_000050.json",
        "meta_000650.json",
        "model_000050.pt",
        "model_000650.pt",
        "tokenizer.pkl",
    ]
    assert set(hub_files.needed(files, hub_files.choose("hf:a/b", files, ""))) == {
        *files[1::2],
        files[4],
    }


@pytest.mark.parametrize(
    ("settings", "sampling"),
    [({"do_sample": False}, {"temperature": 0}), ({"do_sample": True, "top_k": 5}, {"top_k": 5})],
)
def test_a_models_sampling_defaults_travel(settings, sampling, folder, out):
    edit_json(folder / "generation_config.json", **settings)
    back = written(written(folder, out.with_suffix(".gguf")), out, "hf")
    assert ggmlkit.load(folder).sampling == ggmlkit.load(back).sampling == sampling
    assert json.loads((back / "generation_config.json").read_text()).items() >= settings.items()


def test_an_adapter_beside_the_weights_gets_a_note(folder):
    edit_json(folder / "adapter_config.json", r=8)
    assert "not applied" in ggmlkit.load(folder).notes[0]


def test_the_file_that_is_named_is_the_model_that_opens(folder):
    for path in META.glob("*.*"):
        shutil.copy(path, folder)
    assert [ggmlkit.load(folder / name).format for name in ("", INDEX, "params.json")] == [
        "hf",
        "hf",
        "torch",
    ]
