"""Whatever a family does not compute, and whatever a format cannot store, is named."""

import json
import re

import numpy as np
import pytest
from support import FAMILIES, as_stored, copied, edit_json, family_logit_error, like, written

import ggmlkit

YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 12, "long_factor": [2] * 12}


def edited(sample, tmp_path, **changes):
    folder = copied(FAMILIES / sample, tmp_path)
    config = json.loads((folder / "config.json").read_text())
    edit_json(
        folder / "config.json",
        **(
            {"text_config": config["text_config"] | changes} if "text_config" in config else changes
        ),
    )
    return folder


@pytest.mark.parametrize(
    ("sample", "changes", "cause"),
    [
        ("qwen3", {"hidden_act": "relu"}, "hidden_act"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen3", {"rope_scaling": LONGROPE}, "longrope"),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 2.0, "odd": 0.8}}, "odd"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ("qwen3", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config .* hqq"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": None}, r"model\.layers\.1"),
        ("gemma2", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (
            "gemma3",
            {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}},
            "linear",
        ),
        ("granite", {"sliding_window": 4}, "sliding_window"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gptj", {"activation_function": "relu"}, "activation_function"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
        ("mpt", {"attn_config": {"alibi": False}}, "alibi"),
        ("mpt", {"logit_scale": 0.5}, "logit_scale"),
    ],
)
def test_a_key_that_is_not_computed_is_refused_and_the_folder_still_copied(
    sample, changes, cause, tmp_path, out
):
    folder = edited(sample, tmp_path, **changes)
    for attempt in (
        lambda: ggmlkit.Model(ggmlkit.load(folder)),
        lambda: ggmlkit.load(folder, canonical=True),
        lambda: ggmlkit.convert(folder, out, to="gguf", lossy=True),
    ):
        with pytest.raises(ggmlkit.UnsupportedError, match=cause):
            attempt()
    assert "ggmlkit" not in ggmlkit.inspect(folder)["runs_with"]
    assert (
        ggmlkit.load(written(folder, out, "hf")).tensors.keys()
        == ggmlkit.load(folder).tensors.keys()
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [("attention.causal", "false"), ("expert_count", "4"), ("attention.value_length", "8")],
)
def test_a_gguf_key_that_is_not_computed_is_refused(key, value, out):
    written(FAMILIES / "qwen3", out, "gguf", meta={f"qwen3.{key}": value})
    with pytest.raises(ggmlkit.UnsupportedError, match=key):
        ggmlkit.Model(ggmlkit.load(out))


def test_an_unknown_key_that_computes_nothing_is_only_noted(tmp_path):
    folder = edited("qwen3", tmp_path, trained_by="us", use_mrope=False, unsloth_version="2026.1")
    assert family_logit_error(folder, "qwen3") < 1e-4
    (note,) = ggmlkit.inspect(folder)["notes"]
    assert note.endswith("not used: trained_by.")


@pytest.mark.parametrize(
    ("sample", "changes"),
    [
        ("qwen2", {"rope_theta": 1e4, "rope_scaling": YARN}),
        ("gptneox", {"rotary_emb_base": 10000, "rotary_pct": 0.25}),
        (
            "qwen2.5-vl",
            {"rope_theta": 1e5, "rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}},
        ),
        (
            "gemma3",
            {
                "rope_local_base_freq": 500,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "layer_types": None,
                "sliding_window_pattern": 6,
            },
        ),
        (
            "phi3",
            {
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.5,
                "rope_scaling": {
                    "type": "su",
                    "short_factor": [1, 1.1, 1.2, 1.3],
                    "long_factor": [1.5, 3, 6, 9],
                },
            },
        ),
    ],
)
def test_transformers_4s_spellings_mean_the_same(sample, changes, tmp_path):
    assert (
        family_logit_error(edited(sample, tmp_path, rope_parameters=None, **changes), sample) < 1e-4
    )


def test_mistral_with_layer_types_is_ministral(tmp_path):
    assert (
        family_logit_error(edited("ministral", tmp_path, model_type="mistral"), "ministral") < 1e-4
    )


def test_names_without_their_prefix_and_stored_masks_are_read(out):
    source = as_stored(FAMILIES / "gpt2")
    changes = {name.removeprefix("transformer."): tensor for name, tensor in source.tensors.items()}
    changes |= dict.fromkeys(source.tensors) | {"h.0.attn.masked_bias": np.array(-np.inf)}
    written(source.replace(tensors=changes), out, "hf")
    assert family_logit_error(out, "gpt2") < 1e-4
    assert ggmlkit.verify(out) == []


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"model.norm.weight": None}, "lacks output_norm"),
        ({"model.norm.weight": np.ones(3)}, r"shape \[3\]"),
    ],
)
def test_a_damaged_folder_is_listed_but_neither_run_nor_verified(tensors, cause, out):
    written(as_stored(FAMILIES / "qwen3").replace(tensors=tensors), out, "hf")
    assert "ggmlkit" not in ggmlkit.inspect(as_stored(out))["runs_with"]
    for attempt in (ggmlkit.verify, ggmlkit.load, lambda path: ggmlkit.Model(as_stored(path))):
        with pytest.raises(ggmlkit.DamagedError, match=cause):
            attempt(out)


def test_a_family_that_we_lack_is_named_with_those_we_have(tmp_path, cli):
    said = cli(
        "eval", edited("qwen3", tmp_path, model_type="jamba"), "--tokens", "1", status=1
    ).prose
    for phrase in ("architecture jamba", "gemma3", "qwen3", "can still be inspected", "hf"):
        assert phrase in said


@pytest.mark.parametrize(
    ("sample", "changes", "to", "cause"),
    [
        ("gemma2", {"query_scalar": 7.0}, "gguf", "query_scalar"),
        ("gemma2", {"attention_cap": None}, "gguf", "attention_cap"),
        (
            "gemma3",
            {"rope_scaling": "yarn", "rope_attention_factor": 2.0},
            "gguf",
            "rope_attention_factor",
        ),
        ("mpt", {"attention_scale": 0.5}, "gguf", "attention_scale"),
        ("gptneox", {"rope_base": 500.0}, "ggml", "rope_base"),
        ("phi3", {"sliding_window": 4, "sliding_layers": (True, False)}, "hf", "sliding_layers"),
    ],
)
def test_a_setting_that_a_format_cannot_store_needs_lossy(sample, changes, to, cause, out):
    source = like(sample, **changes)
    with pytest.raises(ggmlkit.UnsupportedError, match=rf"{cause}.*--lossy"):
        ggmlkit.convert(source, out, to=to)
    assert cause in " ".join(ggmlkit.convert(source, out, to=to, lossy=True).warnings)


@pytest.mark.parametrize(("sample", "to"), [("gemma2", "gguf"), ("mpt", "ggml")])
def test_an_output_matrix_is_not_dropped_where_the_runtime_takes_none(sample, to, out):
    source = like(sample)
    with pytest.raises(ggmlkit.UnsupportedError, match="output matrix"):
        ggmlkit.convert(
            source.replace(tensors={"output.weight": -source.tensors["token_embd.weight"].numpy()}),
            out,
            to=to,
        )


@pytest.mark.parametrize(
    ("sample", "changes", "to"),
    [("qwen2", {"head_size": 8}, "gguf"), ("gpt2", {"feed_forward_length": 64}, "ggml")],
)
def test_a_size_that_no_reader_could_find_is_refused_even_if_lossy(sample, changes, to, out):
    with pytest.raises(
        ggmlkit.UnsupportedError, match=f"no room for this model's {next(iter(changes))}"
    ):
        ggmlkit.convert(like(sample, **changes), out, to=to, lossy=True)


def test_what_llama_cpp_computes_otherwise_in_any_context_needs_lossy(out):
    with pytest.raises(ggmlkit.UnsupportedError, match=r"beta_fast.*--lossy"):
        ggmlkit.convert(FAMILIES / "qwen2-window", out, to="gguf")
    assert not out.exists()
    result = ggmlkit.convert(FAMILIES / "qwen2-window", out, to="gguf", lossy=True)
    assert re.search("(?s)sliding window.*beta_fast", "".join(sorted(result.warnings)))


@pytest.mark.parametrize(("sample", "right_within"), [("ministral", None), ("phi3", 32)])
def test_a_file_declares_the_context_that_llama_cpp_gets_right(sample, right_within, out):
    source = ggmlkit.load(FAMILIES / sample)
    stored = ggmlkit.load(written(source, out, "gguf"), canonical=False)
    declared = stored.metadata[f"{stored.architecture}.context_length"]
    assert declared == (right_within or source.config["sliding_window"])
    assert declared < source.config["context_length"]
    back = written(out, out.with_name("back"), "hf", outtype="f32")
    assert ggmlkit.load(back).config["context_length"] == source.config["context_length"]


def test_a_format_without_the_family_names_those_with_it(out):
    with pytest.raises(ggmlkit.UnsupportedError, match=r"gptj.*It can become: ggml, hf"):
        ggmlkit.convert(FAMILIES / "gptj", out, to="gguf")
