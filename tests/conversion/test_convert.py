import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    HF,
    LLAMA3_SCALING,
    META,
    TARGETS,
    WISP,
    bpe_tokenizer,
    llama,
    logits_of,
    written,
    zeros,
)

import ggmlkit
from ggmlkit.quant import F16

EXACT = [to for to in TARGETS if to != "llama2c-v2"]
FIRST_GENERATION = [to for to in TARGETS if to.startswith(("ggm", "ggj", "llama2c"))]


def types_of(path):
    return {
        name.removesuffix(".weight"): tensor.type
        for name, tensor in ggmlkit.load(path).tensors.items()
    }


@pytest.mark.parametrize("to", EXACT)
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(
    kv_heads=st.integers(1, 3), sharing=st.integers(1, 3), pairs=st.integers(1, 6),
    hidden=st.integers(2, 70), tied=st.booleans(),
)  # fmt: skip
def test_any_shape_passes_through_any_format_unchanged(to, kv_heads, sharing, pairs, hidden, tied):
    heads = {"head_count": kv_heads * sharing, "kv_head_count": kv_heads}
    source = llama(
        **heads,
        embedding_length=2 * pairs * kv_heads * sharing,
        feed_forward_length=hidden,
        tied=tied,
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        result = ggmlkit.load(
            written(source, Path(folder, "out"), to),
            config={"norm_eps": 1e-5, "context_length": 256},
        )
        difference = ggmlkit.diff(source, result)
    assert {entry["error"] for entry in difference["tensors"]} == {0}
    assert (difference["config"], difference["only_in_model"], difference["only_in_other"]) == (
        {},
        [],
        [],
    )
    assert ("output.weight" in result.tensors) == (not tied or to.startswith(("ggm", "ggj")))


@pytest.mark.parametrize("to", TARGETS)
def test_a_dry_run_gives_the_exact_size_and_writes_nothing(to, out, cli):
    planned = cli("convert", META, out, "--to", to.upper(), "--dry-run", "--json").json
    assert not any(out.parent.iterdir())
    assert "blk.0.attn_q.weight" in cli("convert", META, out, "--to", to, "--dry-run").out
    files = ggmlkit.convert(META, out, to=to).files
    assert planned["bytes"] == sum(path.stat().st_size for path in files)


@pytest.mark.parametrize("to", FIRST_GENERATION)
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"rope_base": 1e6}, "rope base"),
        ({"rope_scaling": "linear", "rope_factor": 2}, "rope scaling"),
        ({"head_size": 32}, "head_dim"),
        ({"sliding_window": 8}, "sliding window"),
        ("bpe", "bpe tokenizer"),
    ],
)
def test_what_a_target_cannot_express_is_refused_unless_lossy(to, config, cause, out, tmp_path):
    source = llama(tokenizer=bpe_tokenizer(tmp_path)) if config == "bpe" else llama(**config)
    hopeless = cause == "head_dim" and to.startswith("llama2c")
    with pytest.raises(ggmlkit.UnsupportedError, match=cause if hopeless else rf"{cause}.*--lossy"):
        ggmlkit.convert(source, out, to=to, lossy=hopeless)
    assert not out.exists()
    if not hopeless:
        assert cause in " ".join(ggmlkit.convert(source, out, to=to, lossy=True).warnings)
        assert ggmlkit.load(out).config["head_size"] == source.config["head_size"]


def test_another_epsilon_or_context_is_only_a_warning(out):
    warnings = " ".join(ggmlkit.convert(llama(norm_eps=1e-3), out, to="ggjt3").warnings)
    assert "--set norm_eps=0.001" in warnings
    assert "--set context_length=256" in warnings


@pytest.mark.parametrize(
    "config", [LLAMA3_SCALING, {"rope_scaling": "linear", "rope_factor": 4}, {"sliding_window": 9}]
)
def test_positions_mean_the_same_through_gguf_and_back(config, out):
    source = llama(**config)
    assert (
        np.abs(logits_of(source) - logits_of(llama(rope_base=source.config["rope_base"]))).max()
        > 1e-3
    )
    back = written(written(source, out, "gguf"), out.with_name("folder"), "hf")
    np.testing.assert_allclose(logits_of(out), logits_of(source), atol=1e-4)
    assert ggmlkit.load(back).config == source.config


@pytest.mark.parametrize(
    ("old", "new"),
    [("q4_0", "q4_0"), ("q4_1", "q4_1"), ("q5_0", "q5_0"), ("q8_0", "q8_0"), ("q4_2", "q8_0")],
)
def test_old_blocks_keep_their_codes_or_get_a_type_that_holds_them(old, new, out):
    result = ggmlkit.convert(written(META, out, "ggjt1", outtype=old), out.with_suffix(".gguf"))
    matrices = [tensor for tensor in result.tensors if len(tensor.shape) == 2]
    assert {tensor.type for tensor in matrices} == {new}
    assert max(tensor.error for tensor in matrices) < (1e-3 if old == new else 1e-2)
    # An f16 weight over -8 is an f16 again, so Q4_0's scales need no rounding.
    assert any("scales were rounded" in warning for warning in result.warnings) == (
        old in ("q4_1", "q8_0")
    )


def test_quantising_twice_gets_a_warning(out):
    result = ggmlkit.convert(
        written(HF, out, "gguf", outtype="q8_0"), out.with_suffix(".gguf"), outtype="q4_0"
    )
    assert "already quantised" in result.warnings[0]


def test_a_mix_favours_some_tensors_unless_pure_or_overridden(out, cli):
    def types(*flags):
        cli("convert", META, out, "--to", "gguf", "--outtype", "Q4_K_M", "--force", *flags)
        return [
            types_of(out)[name]
            for name in ("output", "blk.1.attn_v", "blk.0.attn_v", "blk.1.attn_q", "output_norm")
        ]

    assert types() == ["q6_k", "q6_k", "q4_k", "q4_k", "f32"]
    assert types("--pure") == ["q4_k"] * 4 + ["f32"]
    assert types("--tensor-type", "blk.*.attn_v=q8_0") == ["q6_k", "q8_0", "q8_0", "q4_k", "f32"]


def test_rows_that_are_not_whole_blocks_fall_back_and_the_real_size_shows(out):
    result = ggmlkit.convert(WISP, out, to="gguf", outtype="q4_k_s")
    assert [types_of(out)[name] for name in ("blk.4.attn_q", "blk.4.ffn_down", "token_embd")] == [
        "q5_0",
        "f16",
        "q8_0",
    ]
    assert "fall back" in result.warnings[0]
    assert result.bits_per_weight == ggmlkit.inspect(out)["bits_per_weight"] > 7
    with pytest.raises(ggmlkit.UnsupportedError, match="172 weights"):
        ggmlkit.convert(WISP, out.with_name("old"), to="ggml", outtype="q4_0")


@pytest.mark.parametrize(
    ("value", "outtype", "cause"),
    [
        (7e4, "f16", "beyond the range"),
        (1e9, "q4_0", "beyond the range"),
        (1e12, "q6_k", "beyond the range"),
        (np.nan, "q8_0", "NaN"),
        (np.inf, "bf16", "NaN or infinity"),
        (np.nan, "q4_k_m", "NaN"),
    ],
)
def test_a_value_that_the_type_cannot_hold_stops_the_conversion(value, outtype, cause, out):
    source = llama(feed_forward_length=256)
    values = source.tensors["blk.1.ffn_down.weight"].numpy()
    values[3, 4] = value
    with pytest.raises(
        ggmlkit.UnsupportedError, match=rf"blk\.1\.ffn_down\.weight holds .*{cause}"
    ):
        ggmlkit.convert(
            source.replace(tensors={"blk.1.ffn_down.weight": values}),
            out,
            to="gguf",
            outtype=outtype,
        )
    assert not any(out.parent.iterdir())


def test_check_reports_the_distance_and_fails_on_a_changed_model(out, cli):
    exact = cli("convert", HF, out, "--to", "torch", "--check", "--json").json["check"]
    assert exact["max_logit_difference"] == exact["kl_mean"] == 0
    rounded = cli("convert", HF, out.with_suffix(".gguf"), "--outtype", "q4_0", "--check")
    for phrase in ("bits per weight", "worst error", "largest logit difference", "mean KL 0.0"):
        assert phrase in rounded.prose
    flags = ["--set", "rope_base=50", "--to", "ggjt3", "--lossy", "--check"]
    assert "the check failed" in cli("convert", HF, out.with_name("lossy"), *flags, status=1).err


def test_an_edited_checkpoint_is_saved_and_its_source_is_untouched(out):
    source = ggmlkit.load(HF)
    before = source.tensors["output_norm.weight"].numpy()
    written(source.replace(tensors={"output_norm.weight": 2 * before}), out, "gguf")
    np.testing.assert_allclose(logits_of(out), 2 * logits_of(source), atol=1e-4)
    np.testing.assert_array_equal(source.tensors["output_norm.weight"].numpy(), before)


@pytest.mark.parametrize(
    ("to", "outtype"), [("gguf", "f32"), ("torch", "f32"), ("hf", "f32"), ("ggml", "f16")]
)
def test_a_conversion_never_holds_a_whole_large_tensor(to, outtype, out, monkeypatch):
    monkeypatch.setattr("ggmlkit.formats.writing.output.WEIGHTS_PER_WRITE", 1 << 14)
    wide = {
        "blk.0.ffn_gate": (60_000, 64),
        "blk.0.ffn_up": (60_000, 64),
        "blk.0.ffn_down": (64, 60_000),
    }
    tensors = {f"{name}.weight": zeros(shape, F16) for name, shape in wide.items()}
    source = llama(layer_count=1).replace(tensors=tensors, config={"feed_forward_length": 60_000})
    tracemalloc.start()
    ggmlkit.convert(source, out, to=to, outtype=outtype, check=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60_000 * 64 * 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--to"),
        (["--to", "onnx"], "no format onnx"),
        (["--to", "gguf", "--outtype", "q9_9"], "q4_k_m"),
        (["--to", "ggjt3", "--parts", "2"], "--parts does not apply"),
        (["--to", "ggml", "--parts", "5"], "do not divide"),
        (["--to", "hf", "--meta", "a=b"], "--meta does not apply"),
        (["--to", "gguf", "--tensor-type", "nothing=f16"], "matches no matrix"),
        (["--to", "gguf", "--set", "epsilon=1"], "norm_eps"),
        (["--to", "gguf", "--set", "head_count=8"], "do not fit"),
        (["--to", "gguf", "--set", "rope_factor=4"], "without rope scaling"),
        (
            ["--to", "gguf", "--set=head_count=8", "--set=kv_head_count=4", "--set=head_size=16"],
            "config.json",
        ),
    ],
)
def test_wrong_usage_is_explained_with_status_2(flags, cause, cli, out):
    assert cause in cli("convert", HF, out, *flags, status=2).err


@pytest.mark.parametrize(("to", "outtype"), [("hf", "bf16"), ("torch", "f16")])
def test_narrowing_the_weights_leaves_rope_scaling_exact(to, outtype, out):
    source = llama(**LLAMA3_SCALING)
    assert (
        ggmlkit.load(
            written(written(source, out.with_suffix(".gguf")), out, to, outtype=outtype)
        ).config
        == source.config
    )


def test_metas_params_hold_an_unusual_head_size(out):
    written(llama(head_size=32), out, "torch", parts=2, lossy=True)
    np.testing.assert_array_equal(logits_of(out), logits_of(llama(head_size=32)))


@pytest.mark.parametrize("change", [{"rope_scaling": None}, {"rope_factor": 2.0}])
def test_a_setting_replaces_the_old_spelling_of_its_gguf_key(change, out):
    source = written(llama(), out.with_suffix(".gguf"), meta={"llama.rope.scale_linear": "4.0"})
    assert (
        ggmlkit.load(written(ggmlkit.load(source, config=change), out, "gguf")).config.items()
        >= change.items()
    )
