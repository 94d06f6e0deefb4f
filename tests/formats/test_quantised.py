"""Folders that other libraries quantised.

The libraries wrote the samples and computed their logits.
"""

import json

import numpy as np
import pytest
from support import (
    FAMILIES,
    TUNES,
    as_stored,
    copied,
    edit_json,
    family_logit_error,
    tune_logit_error,
    with_files,
    written,
)

import ggmlkit

SAMPLES = sorted(
    folder.name for folder in TUNES.glob("*/") if not folder.name.startswith("adapter")
)
REPACKED = {
    "gptq": "q4_0", "gptq-3": "q4_1", "gptq-8": "q8_0", "awq": "q4_1", "compressed-int4": "q4_0",
    "compressed-int4-zeros": "q4_1", "compressed-int8": "q8_0", "bitsandbytes-int8": "q8_0",
    "mlx-4": "q4_1",
}  # fmt: skip
each_sample = pytest.mark.parametrize("sample", SAMPLES)
MATRIX = "blk.0.attn_q.weight"


def changed(sample, folder, change=lambda tensors: None, **settings):
    """A copy with other tensors, or other quantisation settings."""
    tensors = dict(as_stored(TUNES / sample).tensors)
    change(tensors)
    config = json.loads((TUNES / sample / "config.json").read_text())
    config |= {
        key: config[key] | settings
        for key in ("quantization", "quantization_config")
        if key in config
    }
    return with_files(folder, tensors, "model.safetensors", config=config)


@each_sample
def test_it_computes_what_its_library_does_and_converts(sample, out):
    assert tune_logit_error(TUNES / sample, sample) < 1e-4
    assert tune_logit_error(TUNES / sample, sample, "jit") < 0.15  # with int8 activations
    for to in ("gguf", "hf"):
        result = written(TUNES / sample, out.with_name(to), to, outtype="f32")
        assert tune_logit_error(result, sample) < 1e-4
        assert (
            max(entry["error"] for entry in ggmlkit.diff(TUNES / sample, result)["tensors"]) < 1e-6
        )
    assert "quantization" not in (result / "config.json").read_text()


@each_sample
def test_any_range_of_rows_is_those_rows(sample):
    for tensor in ggmlkit.load(TUNES / sample, canonical=True).tensors.values():
        for start, stop in [(1, 2), (7, 19), (tensor.shape[0] - 5, tensor.shape[0])] * (
            len(tensor.shape) == 2
        ):
            assert np.array_equal(tensor.rows(start, stop), tensor.numpy()[start:stop])


@each_sample
def test_codes_are_kept_where_a_ggml_type_holds_them_and_otherwise_it_is_said(sample, out):
    result = ggmlkit.convert(
        TUNES / sample, out, to="gguf", outtype=None if sample in REPACKED else "q4_0"
    )
    tensor = next(tensor for tensor in result.tensors if tensor.name == MATRIX)
    if sample in REPACKED:
        assert (tensor.type, tensor.method) == (REPACKED[sample], "repack")
        assert tensor.error < 2e-3  # of float16 scales
        assert any("keep their codes" in note for note in result.notes)
    else:
        assert any("already quantised" in warning for warning in result.warnings)


@each_sample
def test_parameters_are_counted_as_weights_and_a_copy_stays_quantised(sample, out):
    report = ggmlkit.inspect(TUNES / sample)
    assert report["parameters"] == ggmlkit.inspect(TUNES / "fp8-row")["parameters"]
    assert tune_logit_error(written(TUNES / sample, out, "hf"), sample) < 1e-4
    assert ggmlkit.inspect(out)["bits_per_weight"] == report["bits_per_weight"]


@each_sample
def test_a_matrix_that_lacks_a_part_or_has_one_cut_short_is_never_run(sample, tmp_path):
    parts = {
        name: t for name, t in ggmlkit.load(TUNES / sample).tensors.items() if "q_proj" in name
    }
    needed = [
        name
        for name in parts
        if not name.endswith(("bias", "g_idx", "weight_format", "zero_point"))
    ]
    for number, name in enumerate(needed):
        values = parts[name].raw(0, parts[name].source.count).ravel()[:3]
        for change in (
            lambda tensors, name=name: tensors.pop(name),
            lambda tensors, name=name, values=values: tensors.update({name: values}),
        ):
            with pytest.raises(ggmlkit.Error):
                ggmlkit.Model(
                    ggmlkit.load(changed(sample, tmp_path / str(number), change)), "numpy"
                )


def test_the_second_version_of_gptq_stores_zeros_as_they_are(tmp_path):
    def add_one(tensors):
        tensors |= {
            n: (t.numpy().view("u4") + 0x11111111).view("i4")
            for n, t in tensors.items()
            if "qzeros" in n
        }

    assert (
        tune_logit_error(changed("gptq", tmp_path, add_one, checkpoint_format="gptq_v2"), "gptq")
        < 1e-4
    )


def test_fp8_as_deepseek_and_qwen_name_it(tmp_path):
    def rename(tensors):
        tensors |= {
            f"{name}_inv": tensors.pop(name) for name in list(tensors) if name.endswith("_scale")
        }

    folder = changed("fp8-block", tmp_path, rename, quant_method="fp8", weight_block_size=[16, 32])
    assert tune_logit_error(folder, "fp8-block") < 1e-4


@pytest.mark.parametrize(
    ("sample", "settings", "cause"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "Marlin"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("mlx-4", {"mode": "mxfp8"}, "mxfp8"),
        ("compressed-int4", {"format": "marlin-24"}, "marlin"),
        ("compressed-int4", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("nf4", {"quant_method": "aqlm"}, "aqlm"),
    ],
)
def test_other_layouts_are_refused_by_name(sample, settings, cause, tmp_path, out):
    with pytest.raises(ggmlkit.UnsupportedError, match=cause):
        ggmlkit.convert(
            changed(sample, tmp_path / "changed", **settings), out, to="gguf", lossy=True
        )


def test_settings_that_outlived_a_merge_change_nothing(tmp_path):
    folder = copied(FAMILIES / "qwen3", tmp_path)
    edit_json(
        folder / "config.json",
        quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True},
    )
    assert family_logit_error(folder, "qwen3") < 1e-4
    assert any("left over" in note for note in ggmlkit.load(folder, canonical=True).notes)
