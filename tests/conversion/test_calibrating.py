"""The options of a calibrated conversion: sizes, several types, estimates and refusals."""

import re
import shutil

import numpy as np
import pytest
from support import DEMO, HELDOUT, WISP, by_another, contents, divergence, llama, written

import ggmlkit
from ggmlkit.calibration import cost

SHORT = {"calibrate": "auto", "calibration_tokens": 512, "calibration_effort": "low", "threads": 1}


def test_a_budget_is_filled_and_beats_the_mix_of_its_size(tmp_path):
    mix = ggmlkit.convert(DEMO, tmp_path / "a" / "m.gguf", outtype="q3_k_m", **SHORT)
    ours = written(DEMO, tmp_path / "b" / "m.gguf", size=mix.bytes, **SHORT)
    assert 0.97 * mix.bytes <= ours.stat().st_size <= mix.bytes
    assert divergence(DEMO, ours) < divergence(DEMO, mix.files[0])


@pytest.mark.parametrize("size", [1000, "1kb", "1.5bpw"])
def test_a_budget_too_small_is_refused_with_the_smallest_that_can_be_met(size, out):
    with pytest.raises(ggmlkit.Error, match="smallest") as refusal:
        ggmlkit.convert(WISP, out, to="gguf", size=size)
    smallest = re.search(r"--size (\S+)\.$", str(refusal.value))[1]
    result = ggmlkit.convert(WISP, out, to="gguf", size=smallest, **SHORT)
    assert (
        result.bits_per_weight <= float(smallest[:-3])
        if "bpw" in smallest
        else result.bytes <= int(smallest)
    )


def test_several_types_give_the_files_that_each_would_alone(tmp_path):
    results = ggmlkit.convert(
        WISP, tmp_path / "both" / "m-{type}.gguf", outtype="q4_0,q8_0", **SHORT
    )
    for name in ("q4_0", "q8_0"):
        ggmlkit.convert(WISP, tmp_path / "alone" / f"m-{name}.gguf", outtype=name, **SHORT)
    assert [result.files[0].name for result in results] == ["m-q4_0.gguf", "m-q8_0.gguf"]
    assert contents(tmp_path / "both") == contents(tmp_path / "alone")


def test_several_types_end_in_a_table_for_a_model_card(cli, tmp_path):
    header, _, small, large = cli(
        "convert", WISP, tmp_path / "m-{type}.gguf", "--outtype", "q4_0,q8_0", "--check"
    ).out.splitlines()
    assert header == "| File | Type | Size | Bits per weight | Mean KL | Same top token |"
    assert float(small.split("|")[5]) > float(large.split("|")[5]) > 0


def test_a_dry_run_estimates_and_writes_nothing(cli, out):
    ran = cli(
        "convert",
        DEMO,
        out,
        "--to",
        "gguf",
        "--outtype",
        "q3_k_m",
        "--calibrate",
        "auto",
        "--dry-run",
    )
    assert re.search(
        r"calibration about \d+ s, with .* of memory and .* of temporary files", ran.prose
    )
    assert not list(out.parent.iterdir())


def test_too_little_memory_is_refused_at_once(monkeypatch, out):
    monkeypatch.setattr(cost, "available_memory", lambda: 1 << 20)
    with pytest.raises(ggmlkit.Error, match="GB of memory"):
        ggmlkit.convert(WISP, out, to="gguf", outtype="q4_0", stage_progress=pytest.fail, **SHORT)


def test_too_little_disk_is_refused_at_once(monkeypatch, out):
    full = shutil.disk_usage(out.parent)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: full)
    with pytest.raises(ggmlkit.Error, match="Make room"):
        ggmlkit.convert(WISP, out, to="gguf", outtype="q4_0", stage_progress=pytest.fail, **SHORT)


@pytest.mark.parametrize(
    ("outtype", "hinted"), [("q4_0", True), ("q2_k", True), ("q5_0", False), ("f16", False)]
)
def test_few_bits_without_calibration_get_a_hint(outtype, hinted, out):
    notes = ggmlkit.convert(WISP, out, to="gguf", outtype=outtype).notes
    assert any("--calibrate auto" in note for note in notes) == hinted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outtype": "f16", "calibrate": "auto"}, "nothing to calibrate"),
        ({"outtype": "q4_0", "calibrate": "auto", "imatrix": HELDOUT}, "one of them"),
        ({"outtype": "q4_0", "save_imatrix": "x.gguf"}, "goes with --calibrate"),
        ({"outtype": "q4_0", "calibration_effort": "low"}, "goes with --calibrate"),
        ({"outtype": "q4_0", "calibrate": "auto", "calibration_effort": "all"}, "low, medium"),
        ({"outtype": "q4_0", "calibration_tokens": 100}, "goes with --calibrate"),
        ({"outtype": "q4_0", "calibrate": "auto", "calibration_tokens": 0}, "must be from"),
        ({"outtype": "q4_0", "calibrate": "missing.txt"}, "missing.txt"),
        ({"outtype": "q4_0", "imatrix": HELDOUT}, "heldout.txt"),
        ({"outtype": "q4_0", "size": "1mb"}, "chooses the types"),
        ({"size": "large"}, "4.2GB"),
        ({"outtype": "q4_0,q8_0"}, "{type}"),
        ({"outtype": "q4_0,q4_0"}, "repeated"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message, out):
    with pytest.raises(ggmlkit.Error, match=re.escape(message)):
        ggmlkit.convert(WISP, out, to="gguf", **options)
    assert not list(out.parent.iterdir())


def _wide():
    return llama(embedding_length=256, feed_forward_length=256, layer_count=1)


@pytest.mark.parametrize(
    ("options", "calibrates"),
    [
        ({"outtype": "iq2_xs"}, True),
        ({"outtype": "iq3_xs"}, True),
        ({"outtype": "q4_0", "tensor_types": {"*ffn_up*": "iq1_m"}}, True),
        ({"outtype": "q4_0", "tensor_types": {"token_embd*": "iq2_s"}}, False),
        ({"outtype": "iq3_m"}, False),
        ({"outtype": "tq2_0"}, False),
    ],
)
def test_a_type_that_needs_an_importance_matrix_calibrates_by_itself(options, calibrates, out):
    planned = ggmlkit.convert(_wide(), out, to="gguf", dry_run=True, **options)
    assert (planned.estimate is not None) == calibrates


def test_that_gives_what_asking_would_and_a_copy_needs_none(tmp_path):
    options = {"outtype": "iq2_xxs", "calibration_tokens": 512, "calibration_effort": "low"}
    unasked = written(_wide(), tmp_path / "a" / "m.gguf", **options)
    asked = written(_wide(), tmp_path / "b" / "m.gguf", calibrate="auto", **options)
    assert unasked.read_bytes() == asked.read_bytes()
    assert ggmlkit.convert(asked, tmp_path / "c.gguf", outtype="iq2_xxs").estimate is None


def test_a_model_that_does_not_run_is_refused_such_a_type(out):
    source = written(_wide(), out.with_name("a.gguf"))
    unknown = by_another(source, **{"general.architecture": "unheard-of"})
    with pytest.raises(ggmlkit.UnsupportedError, match="--imatrix"):
        ggmlkit.convert(unknown, out, to="gguf", outtype="iq2_xs")


def test_a_budget_reaches_below_two_bits_and_finds_ternary_weights(out):
    model = _wide()
    name = "blk.0.ffn_up.weight"
    model = model.replace(tensors={name: np.sign(model.tensors[name].numpy().round(1)) / 16})
    result = ggmlkit.convert(model, out, to="gguf", size="1.95bpw", **SHORT)
    assert 1.85 < result.bits_per_weight <= 1.95
    assert {each.name: each.type for each in result.tensors}[name] == "tq1_0"
