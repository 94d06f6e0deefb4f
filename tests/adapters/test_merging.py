"""What does not need PEFT at hand. tests/peers/test_peft.py has it judge every kind of change."""

import re
import struct
from dataclasses import replace

import numpy as np
import oslex
import pytest
from support import (
    CHATML,
    FAMILIES,
    HF,
    TARGETS,
    TUNES,
    bpe_tokenizer,
    by_another,
    copied,
    edit_json,
    llama,
    logits_of,
    lora_pairs,
    peft_folder,
    tune_logit_error,
    with_files,
    written,
)

import ggmlkit

Q, DOWN = "model.layers.1.self_attn.q_proj", "model.layers.0.mlp.down_proj"
SHAPES = {Q: (64, 64), DOWN: (64, 192)}
PAIRS, PREFIX = lora_pairs(SHAPES), "base_model.model."


@pytest.fixture
def base(tmp_path):
    return written(llama(), tmp_path / "base" / "hf", "hf")


@pytest.fixture
def adapter(tmp_path):
    return peft_folder(tmp_path / "tuned" / "adapter", PAIRS)


def by_hand(base, folder, scale=2.0):
    """The merge in the folder's own arrangement, with no code of ours but the container's."""
    stored = ggmlkit.load(copied(base / "model.safetensors", folder)).tensors
    tensors = {name: tensor.numpy() for name, tensor in stored.items()}
    for module in SHAPES:
        tensors[f"{module}.weight"] += (
            scale
            * PAIRS[f"{PREFIX}{module}.lora_B.weight"]
            @ PAIRS[f"{PREFIX}{module}.lora_A.weight"]
        )
    return with_files(copied(base, folder), tensors, "model.safetensors")


@pytest.mark.parametrize(
    "to", [name for name in TARGETS if name.startswith(("gguf", "hf", "torch", "llama2c-v0"))]
)
def test_a_base_in_any_format_takes_the_adapter_in_its_own_order(to, base, adapter, tmp_path, out):
    wanted, source = logits_of(by_hand(base, tmp_path)), written(base, out, to)
    assert np.abs(wanted - logits_of(base)).max() > 0.1
    for backend in ("numpy", "jit"):
        np.testing.assert_allclose(
            logits_of(ggmlkit.load(source, lora=adapter), backend), wanted, atol=1e-4
        )
    np.testing.assert_allclose(
        logits_of(written(source, out.with_name("m.gguf"), lora=adapter)), wanted, atol=1e-4
    )


def test_scales_in_every_form(base, adapter, tmp_path, cli, out):
    wanted = logits_of(by_hand(base, tmp_path, 3.0))
    forms = [
        {"lora": (adapter, 1.5)},
        {"lora": {adapter: 1.5}},
        {"lora": adapter, "lora_scaled": [(adapter, 0.5)]},
    ]
    for form in forms:
        np.testing.assert_allclose(logits_of(ggmlkit.load(base, **form)), wanted, atol=1e-4)
    cli(
        "convert",
        base,
        out,
        "--to",
        "gguf",
        "--lora-scaled",
        adapter,
        "-0.5",
        "--lora",
        adapter,
        "--lora",
        adapter,
    )
    np.testing.assert_allclose(logits_of(out), wanted, atol=1e-4)
    for scale in ("half", "nan"):
        assert "0.5" in cli("inspect", base, "--lora-scaled", adapter, scale, status=2).err


@pytest.mark.parametrize("name", ["adapter-qwen3", "adapter-qwen3-moe"])
@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_mlx_adapters_give_mlx_logits(name, backend, out):
    adapted = ggmlkit.load(FAMILIES / name.removeprefix("adapter-"), lora=TUNES / name)
    assert tune_logit_error(adapted, name, backend) < 1e-4
    assert tune_logit_error(written(adapted, out, "gguf", outtype="f32"), name, backend) < 1e-4


def test_a_ggla_adapter_is_taken_as_peft_trained_it(base, tmp_path):
    data = b"algg" + struct.pack("<Iii", 1, 4, 8)
    for module, stem in {Q: "layers.1.attention.wq", DOWN: "layers.0.feed_forward.w2"}.items():
        for half, values in (
            ("A", PAIRS[f"{PREFIX}{module}.lora_A.weight"].T),
            ("B", PAIRS[f"{PREFIX}{module}.lora_B.weight"]),
        ):
            name = f"{stem}.weight.lora{half}".encode()
            data += struct.pack("<5I", 2, len(name), 0, *values.shape[::-1]) + name
            data += bytes(-len(data) % 32) + values.astype("<f4").tobytes()
    (tmp_path / "adapter.bin").write_bytes(data)
    adapted = ggmlkit.load(base, lora=tmp_path / "adapter.bin")
    assert any("assumed" in note for note in adapted.notes)
    np.testing.assert_allclose(logits_of(adapted), logits_of(by_hand(base, tmp_path)), atol=1e-4)


def test_a_quantised_base_keeps_its_other_tensors_and_is_said_to_round_twice(base, adapter, out):
    source = written(base, out, "gguf", outtype="q4_0")
    result = ggmlkit.convert(source, out.with_name("m.gguf"), lora=adapter)
    methods = {
        tensor.name: (tensor.method, tensor.type)
        for tensor in result.tensors
        if tensor.method != "copy"
    }
    assert methods == dict.fromkeys(
        ["blk.0.ffn_down.weight", "blk.1.attn_q.weight"], ("quantise", "q4_0")
    )
    assert any("rounded twice" in warning and "--base" in warning for warning in result.warnings)
    exact = ggmlkit.convert(
        source, out.with_name("f.gguf"), lora=adapter, outtype="f32", check=True
    )
    assert not any("rounded twice" in warning for warning in exact.warnings)
    assert exact.check.max_logit_difference < 1e-4


def test_a_folder_that_another_library_quantised_takes_an_adapter(tmp_path, out):
    folder = peft_folder(
        tmp_path / "adapter", lora_pairs({"model.layers.0.self_attn.q_proj": (32, 64)})
    )
    tokens, plain = list(range(20)), written(TUNES / "nf4", out, "hf", outtype="f32")
    ours, wanted = (
        ggmlkit.Model(ggmlkit.load(each, lora=folder), "numpy").logits(tokens)
        for each in (TUNES / "nf4", plain)
    )
    np.testing.assert_allclose(ours, wanted, atol=1e-5)


def test_calibration_sees_the_merged_model_and_its_result_takes_adapters(
    base, adapter, tmp_path, out
):
    # In q4_0, rounding would move this random model nearly as far as the adapter does.
    options = {"to": "gguf", "outtype": "q5_0", "calibrate": "auto", "calibration_tokens": 512}
    ours = written(base, out, lora=adapter, **options)
    wanted = by_hand(base, tmp_path)
    tuned, plain = (np.abs(logits_of(ours) - logits_of(each)).mean() for each in (wanted, base))
    assert tuned < plain
    merged_later = ggmlkit.load(written(base, out.with_name("base"), **options), lora=adapter)
    error = np.abs(logits_of(merged_later) - logits_of(wanted)).mean()
    assert error < 0.6 * plain
    assert error < 1.1 * np.abs(logits_of(out.with_name("base")) - logits_of(base)).mean()


def test_a_file_whose_channels_were_rescaled_opens_and_takes_no_adapter(base, adapter, out):
    marked = by_another(written(base, out, "gguf"), **{"ggmlkit.rescaled": np.bool_(True)})
    assert "rescaled" in ggmlkit.diff(base, marked)["config"]
    np.testing.assert_allclose(logits_of(marked), logits_of(base), atol=1e-4)
    with pytest.raises(ggmlkit.UnsupportedError, match="rescaled"):
        ggmlkit.load(marked, lora=adapter)


EXTRA = np.ones((3, 64))
FAULTS = [
    (lora_pairs({Q: (32, 64)}), {}, rf"{Q}.lora_A.weight .*\[64, 64\]"),
    (lora_pairs({"model.layers.2.self_attn.q_proj": (64, 64)}), {}, "layers.2.self_attn.q_proj"),
    (PAIRS | {f"{PREFIX}score.weight": EXTRA}, {}, "score.weight"),
    (PAIRS | {f"{PREFIX}{Q}.lora_E": EXTRA}, {}, "lora_E"),
    (PAIRS | {f"{PREFIX}model.norm.weight": EXTRA}, {}, r"model.norm.weight is \[3, 64\]"),
    (PAIRS | {f"{PREFIX}{Q}.lora_B.bias": np.ones(64)}, {}, "q_proj.bias"),
    (PAIRS | {f"{PREFIX}{Q}.lora_magnitude_vector": np.ones(64)}, {}, "lora_magnitude_vector"),
    (PAIRS | {f"{PREFIX}model.embed_tokens.weight": np.ones((600, 64))}, {}, "another vocabulary"),
    (dict(list(PAIRS.items())[1:]), {}, f"lacks {Q}.lora_A"),
    ({name: np.zeros(0) for name in PAIRS}, {}, "sharded"),
    ({name: values.astype("i4") for name, values in PAIRS.items()}, {}, "i32"),
    ({}, {}, "no tensors"),
    (PAIRS, {"use_dora": True}, "lacks .*lora_magnitude_vector"),
    (PAIRS, {"r": 8}, "rank 4"),
    (PAIRS, {"lora_alpha": None}, "lora_alpha"),
    (PAIRS, {"alpha_pattern": {"(": 1}}, "regular expressions"),
    (PAIRS, {"alpha_pattern": {r"(.|.|..)*(?<=!)": 1}}, "within 1 s"),
    (PAIRS, {"peft_type": "VERA"}, "VERA"),
    (PAIRS, {"use_qalora": True}, "QA-LoRA"),
    (PAIRS, {"init_lora_weights": "loftq"}, "loftq"),
]


@pytest.mark.parametrize(
    ("tensors", "config", "cause"), FAULTS, ids=[cause for *_, cause in FAULTS]
)
def test_nothing_of_an_adapter_is_passed_over(tensors, config, cause, base, tmp_path, out):
    with pytest.raises(ggmlkit.Error, match=cause):
        ggmlkit.convert(
            base, out, to="gguf", lora=peft_folder(tmp_path / "adapter", tensors, **config)
        )
    assert not out.exists()


def test_a_saved_tensor_keeps_anothers_product_and_two_that_differ_are_refused(
    base, adapter, tmp_path
):
    first, second = (
        peft_folder(tmp_path / str(n), {f"{PREFIX}{DOWN}.weight": np.full((64, 192), n / 99)})
        for n in (1, 2)
    )
    orders = [
        logits_of(ggmlkit.load(base, lora=order)) for order in ([adapter, first], [first, adapter])
    ]
    assert np.array_equal(*orders)
    with pytest.raises(ggmlkit.UnsupportedError, match="each have their own"):
        ggmlkit.load(base, lora=[first, second])


def test_more_rows_need_their_tokenizer(base, tmp_path):
    rows = {
        f"{PREFIX}{name}.weight": np.ones((520, 64)) for name in ("model.embed_tokens", "lm_head")
    }
    folder = peft_folder(tmp_path / "adapter", rows)
    with pytest.raises(ggmlkit.Error, match="--tokenizer"):
        ggmlkit.load(base, lora=folder)
    assert (
        len(ggmlkit.load(base, lora=folder, tokenizer=bpe_tokenizer(tmp_path / "other")).vocabulary)
        == 520
    )


def test_the_template_that_was_trained_with_comes_along_and_the_stops_stay(adapter):
    (adapter / "chat_template.jinja").write_text(CHATML)
    own = ggmlkit.load(HF).vocabulary
    shape = ggmlkit.load(HF).tensors["blk.0.ffn_down.weight"].shape
    vocabulary = ggmlkit.load(HF, lora=peft_folder(adapter, lora_pairs({DOWN: shape}))).vocabulary
    assert vocabulary == replace(own, chat_template=CHATML)


def test_an_adapter_beside_its_base_and_one_without_its_config(base, adapter, tmp_path):
    wanted = logits_of(ggmlkit.load(base, lora=adapter))
    adapted = ggmlkit.load(peft_folder(base, PAIRS), lora=base)
    assert np.array_equal(logits_of(adapted), wanted)
    assert not any("not applied" in note for note in adapted.notes)
    (adapter / "adapter_config.json").unlink()
    for wrong, cause in (
        (adapter, "adapter_config.json"),
        (HF, "no adapter"),
        (tmp_path / "none", "does not exist"),
    ):
        with pytest.raises(ggmlkit.Error, match=cause):
            ggmlkit.load(base, lora=wrong)


@pytest.mark.parametrize(
    ("name", "shown"), [("example/base", "hf:example/base"), ("/a b/$(c)", "/a b/$(c)")]
)
def test_an_adapter_alone_is_listed_and_the_command_is_given(name, shown, adapter, cli):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=name)
    assert "LoRA adapter" in cli("inspect", adapter).prose
    for command, *more in (["convert", "x.gguf"], ["eval"]):
        given = re.search("`(ggmlkit .*?)`", cli(command, adapter, *more, status=1).err)[1]
        assert oslex.split(given) == ["ggmlkit", command, shown, *more, "--lora", str(adapter)]
