"""mlx-lm loads our folders under its own names, and computes what we do. Or they are refused."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from support import FAMILIES, SAMPLES, formats_of, like, some_tokens, written

import ggmlkit
from ggmlkit.checkpoint.names import EMBEDDING
from ggmlkit.models import families

IN_MLX = [sample for sample in SAMPLES if "mlx" in formats_of(sample, libraries=True)]
TOKENS = some_tokens(24, 32)
YARN = {"rope_scaling": "yarn", "rope_factor": 4.0, "rope_original_context_length": 16}
LLAMA3 = {"rope_low_frequency_factor": 1.0, "rope_high_frequency_factor": 4.0}
ROPES = [
    {"rope_scaling": "linear", "rope_factor": 2.0},
    YARN | LLAMA3 | {"rope_scaling": "llama3"},
    YARN | {"rope_attention_factor": 1.5, "rope_beta_fast": 2.0},
]
REFUSED = ["ernie4.5-moe", "gemma2", "llama4-chunked", "phi3", "qwen2-window"]  # as they stand
mx.disable_compile()  # on a CPU it would call a C++ compiler


def distance(folder, source):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    theirs = np.array(model(mx.array(TOKENS)[None])[0])
    ours = ggmlkit.Model(source, "numpy").logits(TOKENS)
    return np.abs(theirs - ours).max() / ours.std()


def changes_of(architecture, config):
    """One for each setting that is no size, and some others."""
    for key, value in config.items():
        if isinstance(value, bool) and key != "exact_gelu":  # the two are within 0.1%
            yield {key: not value}
        elif isinstance(value, float):
            yield {key: 20 * value if key.endswith(("eps", "base")) else 1.5 * value}
            if key == "attention_temperature":
                yield {key: families()[architecture].settings[key].default, "rope_scaling": None}
        elif isinstance(value, tuple) and value and isinstance(value[0], bool):
            yield {key: value[::-1]}
    yield from (each for each in ROPES if "rope_scaling" in config or "rope_base" in config)
    yield {"sliding_window": 5}
    yield {"sliding_window": None, "sliding_layers": None}
    yield {"expert_used_count": 1}
    yield {"head_size": 2 * config["head_size"]}
    yield {"feed_forward_length": 4 * config["embedding_length"]}
    yield {}


def variations(sample):
    source = ggmlkit.load(FAMILIES / sample)
    family = families()[source.architecture]
    idle = {"sliding_window": None, "sliding_layers": None, "rope_scaling": None}
    for changes in (
        each
        for each in changes_of(source.architecture, source.config)
        if each.keys() <= {*family.settings}
    ):
        for more in ({}, idle)[: 1 + (sample in REFUSED)]:
            try:
                model = like(sample, **more | changes)
                family.validated(model, "run")
            except (ggmlkit.Error, ValueError):
                continue
            yield changes, model
    if "output.weight" in model.tensors and family.of(model).table["output.weight"].optional:
        yield "tied", model.replace(tensors={"output.weight": None})
    elif "output.weight" not in model.tensors:
        output = model.tensors["token_embd.weight"].numpy()[::-1]
        yield (
            "untied",
            replace(model, tensors={**model.tensors, "output.weight": ggmlkit.Tensor.of(output)}),
        )


@pytest.mark.parametrize("sample", IN_MLX)
def test_no_setting_is_lost_in_silence(sample, tmp_path):
    faults = []
    count = 0
    for changes, model in variations(sample):
        try:
            folder = written(model, tmp_path / str(count), "mlx", outtype="f32", check=False)
        except ggmlkit.UnsupportedError:
            continue
        count += 1
        try:
            error = distance(folder, model)
        except Exception as failure:  # it raises all kinds
            error = repr(failure)[:150]
        if not (isinstance(error, float | np.floating) and error < 3e-3):
            faults.append((changes, error))
    assert not faults, "; ".join(map(str, faults))
    assert count or sample in REFUSED


@pytest.mark.parametrize("sample", sorted({*IN_MLX} - {*REFUSED}))
def test_a_quantised_folder_has_its_names_and_our_values(sample, out):
    folder = written(FAMILIES / sample, out, "mlx", outtype="int4", check=False)
    model, _ = load_model(folder)
    stored = mx.load(str(folder / "model.safetensors"))
    foreign = stored.keys() - dict(tree_flatten(model.parameters())).keys()
    assert all("moe_statics" in name for name in foreign)
    assert any(name.endswith(".scales") for name in stored)
    assert distance(folder, ggmlkit.load(folder)) < 3e-3


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("group", "floats"), [(32, "f16"), (64, "bf16"), (128, "bf16")])
def test_mlx_decodes_our_codes_and_its_own_are_no_nearer(bits, group, floats, out, tmp_path):
    source = written(like("qwen3", embedding_length=256), tmp_path / "hf", "hf", outtype=floats)
    folder = written(source, out, "mlx", outtype=f"int{bits}", group_size=group)
    stored = mx.load(str(folder / "model.safetensors"))
    stem = "model.layers.0.mlp.up_proj"
    exact = mx.load(str(source / "model.safetensors"))[f"{stem}.weight"]

    def decoded(codes, *numbers):
        numbers = (each.astype(mx.float32) for each in numbers)
        return np.array(mx.dequantize(codes, *numbers, group_size=group, bits=bits))

    ours = decoded(*(stored[f"{stem}.{part}"] for part in ("weight", "scales", "biases")))
    theirs = decoded(*mx.quantize(exact, group, bits))
    assert stored[f"{stem}.scales"].dtype == stored["model.norm.weight"].dtype == exact.dtype
    read = ggmlkit.load(folder).tensors["blk.0.ffn_up.weight"].numpy()
    np.testing.assert_allclose(read, ours, atol=1e-6)
    exact = np.array(exact.astype(mx.float32))
    assert np.linalg.norm(ours - exact) < np.linalg.norm(theirs - exact)


def test_gpt_oss_keeps_its_mxfp4(tmp_path, out):
    source = written(FAMILIES / "gpt-oss", tmp_path / "source", "hf", outtype="mxfp4_moe")
    folder = written(source, out, "mlx")
    assert ggmlkit.load(folder).tensors["blk.0.ffn_up_exps.weight"].type == "mxfp4"
    assert distance(folder, ggmlkit.load(source)) < 3e-3


def test_mixed_widths_load(out):
    source = like("qwen3-moe", embedding_length=128)
    folder = written(source, out, "mlx", size="4.5bpw", calibration_effort="low")
    assert len({tensor.type for tensor in ggmlkit.load(folder).tensors.values()}) > 3
    assert distance(folder, ggmlkit.load(folder)) < 3e-3


def test_a_dense_granite_hybrid(out):
    folder = written(like("granite-hybrid", expert_count=0), out, "mlx", outtype="int8")
    assert distance(folder, ggmlkit.load(folder)) < 3e-3


@pytest.mark.parametrize("sample", ["deepseek-v2", "deepseek-v3", "mistral4"])
def test_the_matrices_of_a_latent_are_quantised_once(sample, out):
    source = like(sample, latent_size=64, head_size=72, rotary_size=8, value_size=32)
    folder = written(source, out, "mlx", outtype="int4", check=False)
    stored = mx.load(str(folder / "model.safetensors"))
    assert any(name.endswith(("embed_q.scales", "kv_b_proj.scales")) for name in stored)
    assert distance(folder, ggmlkit.load(folder)) < 3e-3


def test_the_first_nanochat(out):
    source = ggmlkit.load(FAMILIES.parent / "nanochat" / "2025-10")
    assert distance(written(source, out, "mlx", outtype="f32"), source) < 3e-3
    folder = written(source, out.with_name("int4"), "mlx", outtype="int4")
    assert distance(folder, ggmlkit.load(folder)) < 3e-3
    faint = source.replace(tensors={EMBEDDING: source.tensors[EMBEDDING].numpy() / 100})
    with pytest.raises(ggmlkit.UnsupportedError, match="norm_eps"):
        written(faint, out.with_name("faint"), "mlx")
