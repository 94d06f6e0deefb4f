"""Models as other tools than transformers and llama.cpp's converter save them."""

import numpy as np
import pytest
from support import (
    FAMILIES,
    TUNES,
    as_stored,
    bpe_tokenizer,
    by_another,
    copied,
    edit_json,
    family_logit_error,
    like,
    put,
    spaces_tokenizer,
    tune_logit_error,
    with_files,
    written,
)

import ggmlkit
from ggmlkit.formats.gguf.container import write_contents

ROTATED = ("attn_q", "attn_output", "ffn_down")


def rotation(width, block, signs):
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return np.diag(signs) @ np.kron(np.eye(width // block), matrix / block**0.5)


@pytest.fixture
def rotated(out):
    """A GGUF that holds W D H for some matrices."""
    source = as_stored(written(FAMILIES / "qwen3", out, "gguf", outtype="f32"))
    names = [name for name in source.tensors if name.split(".")[-2] in ROTATED]
    widths = sorted({source.tensors[name].width for name in names})
    signs = {width: np.random.default_rng(width).choice([-1, 1], width) for width in widths}
    tensors = dict(source.tensors)
    for name in names:
        width = tensors[name].width
        tensors[name] = ggmlkit.Tensor.of(tensors[name].numpy() @ rotation(width, 16, signs[width]))
    keys = {
        "version": np.uint32(1),
        "block_size": np.uint32(16),
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "weight_names": names,
        "sign_widths": np.array(widths, np.int32),
        "sign_values": np.concatenate([*signs.values()]).astype(np.int32),
    }
    path = out.with_name("rotated.gguf")
    keys = {f"prism.hadamard.{key}": value for key, value in keys.items()}
    put(write_contents(path, {**source.metadata, **keys}, tensors))
    return path


@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_rotated_weights_run(backend, rotated):
    assert family_logit_error(rotated, "qwen3", backend) < 1e-3


@pytest.mark.parametrize("to", ["gguf", "hf"])
def test_rotated_weights_convert(to, rotated, tmp_path):
    source = ggmlkit.load(rotated, config={"context_length": 100})
    assert family_logit_error(written(source, tmp_path / "new", to, outtype="f32"), "qwen3") < 1e-4


def test_an_unknown_rotation_is_refused(rotated):
    with pytest.raises(ggmlkit.UnsupportedError, match="transform"):
        ggmlkit.Model(ggmlkit.load(by_another(rotated, **{"prism.hadamard.transform": "paley"})))


def test_ollamas_spellings_and_towers(out):
    source = as_stored(written(FAMILIES / "gpt-oss", out, "gguf", outtype="f32"))
    spellings = {
        "attn_output": "attn_out",
        "sinks.weight": "sinks",
        "post_attention_norm": "ffn_norm",
    }
    tensors = {"v.patch_embd.weight": ggmlkit.Tensor.of(np.ones((2, 32)))}
    for name, tensor in source.tensors.items():
        for usual, own in spellings.items():
            name = name.replace(usual, own)
        tensors[name] = tensor
    keys = {key.replace("gpt-oss.", "gptoss."): value for key, value in source.metadata.items()}
    path = out.with_name("blob")
    put(write_contents(path, keys | {"general.architecture": "gptoss"}, tensors))
    assert family_logit_error(path, "gpt-oss") < 1e-4
    mended = as_stored(written(path, out.with_name("mended"), "gguf", mmproj=False))
    assert (mended.architecture, mended.tensors.keys()) == ("gpt-oss", source.tensors.keys())


@pytest.mark.parametrize("stated", ["gptq", "gptq_v2"])
def test_gptqs_zero_points_are_read_as_they_are_whatever_the_config_says(stated, tmp_path):
    folder = copied(TUNES / "gptq", tmp_path)
    settings = as_stored(folder).metadata["config.json"]["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | {"checkpoint_format": stated})
    assert tune_logit_error(folder, "gptq") < 1e-3
    assert tune_logit_error(ggmlkit.load(folder, reading="gptq_v2"), "gptq") > 0.01


def test_a_quantisers_settings_may_lie_in_a_file_of_their_own(tmp_path):
    folder = copied(TUNES / "gptq", tmp_path)
    settings = as_stored(folder).metadata["config.json"]["quantization_config"]
    edit_json(folder / "config.json", quantization_config=None)
    edit_json(folder / "quantize_config.json", **settings | {"quant_method": None})
    assert tune_logit_error(folder, "gptq") < 1e-3


@pytest.mark.parametrize("reading", ["grouped_by_rank", "grouped_by_expert"])
def test_an_expert_adapter_is_read_in_the_order_that_it_states(reading, tmp_path):
    source = as_stored(TUNES / "adapter-qwen3-moe")
    config = source.metadata["adapter_config.json"] | {"lora_B_layout": reading}
    experts = ggmlkit.load(FAMILIES / "qwen3-moe").config["expert_count"]
    tensors = dict(source.tensors)
    for name in tensors:
        if "experts" in name and "lora_B" in name and reading == "grouped_by_expert":
            values = tensors[name].numpy()
            tensors[name] = (
                values.reshape(len(values), -1, experts).swapaxes(1, 2).reshape(values.shape)
            )
    adapter = with_files(tmp_path, tensors, "adapter_model.safetensors", adapter_config=config)
    model = ggmlkit.load(FAMILIES / "qwen3-moe", lora=adapter)
    assert tune_logit_error(model, "adapter-qwen3-moe") < 1e-3


def test_an_outdated_tokenizer_model_gives_way_to_tokenizer_json(tmp_path, out):
    model = like("qwen2", bpe_tokenizer(tmp_path / "new"))
    written(model, out, "hf")
    copied(spaces_tokenizer(tmp_path / "old"), out)
    assert ggmlkit.load(out).vocabulary.tokens == model.vocabulary.tokens


@pytest.mark.parametrize(("sample", "base"), [("mixtral", 1e6), ("gpt-oss", 150000)])
def test_a_missing_key_gets_the_familys_own_default(sample, base, out):
    path = written(FAMILIES / sample, out, "gguf")
    key = f"{as_stored(path).architecture}.rope.freq_base"
    assert ggmlkit.load(by_another(path, **{key: None})).config["rope_base"] == base


def test_keys_that_ollama_repeats_or_leaves_at_zero(out):
    path = written(like("qwen2", rope_base=10000.0), out, "gguf")
    keys = {"qwen2.attention.head_dim": np.uint32(16), "qwen2.rope.freq_base": np.float32(0)}
    model = ggmlkit.load(by_another(path, **keys), canonical=True)
    assert model.config == ggmlkit.load(path).config
    assert any("assumed rope_base" in note for note in model.notes)


@pytest.mark.parametrize("sample", ["gpt-oss", "qwen3-moe"])
def test_a_mixture_needs_no_size_of_a_dense_feed_forward(sample, out):
    path = written(FAMILIES / sample, out, "gguf", outtype="f32")
    key = f"{as_stored(path).architecture}.feed_forward_length"
    assert family_logit_error(by_another(path, **{key: None}), sample) < 1e-4
