"""A calibration that is stopped goes on, and gives the bytes of one that was not."""

import errno
import gc
import subprocess
import sys
import time

import numpy as np
import pytest
from support import HELDOUT, WISP, every_expert, like, llama, written

import ggmlkit
from ggmlkit.calibration import saved, student
from ggmlkit.calibration.activations import Activations
from ggmlkit.calibration.backward import Backward

SHORT = {"outtype": "q4_0", "calibrate": "auto", "calibration_tokens": 512, "threads": 1}
ROUNDING = "rounding layer by layer"
KILLED = """
import sys, ggmlkit
from ggmlkit.calibration import saved
saved.SNAPSHOT_SECONDS = 0
ggmlkit.convert(
    sys.argv[1], sys.argv[2], outtype="q4_0", calibrate=sys.argv[3], calibration_tokens=512,
    threads=1, force=True, stage_progress=lambda *step: print(flush=True),
)
"""


def folder_of(out):
    return out.with_name(out.name + ".calibration")


def stop_at(stage, step, model, out, **options):
    def interrupt(name, done, total):
        if stage in name and done >= step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ggmlkit.convert(model, out, to="gguf", stage_progress=interrupt, **SHORT | options)


def clean_bytes(model, out, **options):
    return written(
        model, out.parents[1] / "clean" / out.name, "gguf", **SHORT | options
    ).read_bytes()


@pytest.fixture
def calls(monkeypatch):
    """How often each costly step is taken."""
    counts = dict.fromkeys(("round_stage", "advance", "backward"), 0)

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments, **options):
            counts[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    count(student.Student, "round_stage")
    count(Activations, "advance")
    count(Backward, "backward")
    return counts


def test_after_kills_at_random_moments(out):
    source = written(llama(layer_count=6), out.parents[1] / "source.gguf")
    out = out.with_suffix(".gguf")
    wanted = clean_bytes(source, out, calibrate=HELDOUT)
    random = np.random.default_rng(0)
    command = [sys.executable, "-c", KILLED, source, out, HELDOUT]
    for steps in (int(random.integers(200)), 258, *random.integers(4, 12, size=4)):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for _ in range(steps + 1):
                process.stdout.readline()
            time.sleep(random.random() * 0.02)
            process.kill()
    subprocess.run(command, check=True, capture_output=True)
    assert [*out.parent.iterdir()] == [out]
    assert out.read_bytes() == wanted


@pytest.mark.parametrize("seconds", [0, 60])
@pytest.mark.parametrize(("stage", "step"), [("minds", 9), (ROUNDING, 2), (ROUNDING, 10)])
def test_finished_layers_are_not_rounded_again(stage, step, seconds, calls, out, monkeypatch):
    monkeypatch.setattr(saved, "SNAPSHOT_SECONDS", seconds)
    model = llama(layer_count=3)
    wanted = clean_bytes(model, out)
    whole = dict(calls)
    stop_at(stage, step, model, out)
    assert written(model, out, "gguf", **SHORT).read_bytes() == wanted
    assert calls["round_stage"] == 2 * whole["round_stage"]
    if not seconds:  # then the values between layers are saved too
        assert calls["backward"] == 2 * whole["backward"]
        assert calls["advance"] <= 2 * whole["advance"] + 2 * 3
    assert [*out.parent.iterdir()] == [out]


@pytest.mark.parametrize(
    ("sample", "options", "stage"),
    [
        ("qwen3.5-moe", {}, ROUNDING),
        ("gemma4", {}, ROUNDING),
        ("qwen3", {"outtype": None, "size": "7bpw"}, "loses"),
        ("qwen3", {"outtype": None, "size": "7bpw"}, ROUNDING),
    ],
)
def test_experts_shared_caches_and_budgets_go_on_too(sample, options, stage, out, monkeypatch):
    monkeypatch.setattr(saved, "SNAPSHOT_SECONDS", 0)
    model = like(sample, embedding_length=64, **every_expert(sample))
    if stage == ROUNDING:
        stop_at("minds", 7, model, out, **options)
    stop_at(stage, 6, model, out, **options)
    resumed = written(model, out, "gguf", **SHORT | options)
    assert resumed.read_bytes() == clean_bytes(model, out, **options)


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + bytes(9)]
)
def test_damaged_records_are_made_again(damage, out, monkeypatch):
    monkeypatch.setattr(saved, "SNAPSHOT_SECONDS", 0)
    model = llama()
    stop_at(ROUNDING, 7, model, out)
    for file in sorted(folder_of(out).iterdir())[::3]:
        file.write_bytes(damage(file.read_bytes()))
    assert written(model, out, "gguf", **SHORT).read_bytes() == clean_bytes(model, out)


@pytest.mark.parametrize(
    "change",
    [
        {"outtype": "q5_0"},
        {"calibration_tokens": 256},
        {"calibration_effort": "low"},
        {"calibrate": HELDOUT},
        {"tensor_types": {"blk.0.attn_q*": "q8_0"}},
        "weights",
        "config",
    ],
    ids=str,
)
def test_other_inputs_or_options_start_anew(change, out, caplog):
    model = llama()
    stop_at(ROUNDING, 5, model, out)
    options = change if isinstance(change, dict) else {}
    if change == "weights":
        model = model.replace(tensors={"blk.0.attn_norm.weight": np.full(64, 0.5)})
    if change == "config":
        model = llama(rope_base=500.0)
    with caplog.at_level("INFO", "ggmlkit"):
        resumed = written(model, out, "gguf", **SHORT | options)
    assert "other inputs or options" in caplog.text
    assert resumed.read_bytes() == clean_bytes(model, out, **options)
    assert not folder_of(out).exists()


def test_the_message_says_where_the_work_lies_and_how_large_it_is(out, caplog):
    stop_at(ROUNDING, 5, WISP, out)
    size = sum(file.stat().st_size for file in folder_of(out).iterdir())
    assert f"saved in {folder_of(out)} ({size / 1e6:.1f} MB)" in caplog.records[-1].message


def test_a_full_disk_loses_nothing(calls, out, monkeypatch):
    wanted = clean_bytes(WISP, out)
    whole = calls["round_stage"]
    save = np.savez

    def full(file, **record):
        if calls["round_stage"] > whole + 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(file, **record)

    with monkeypatch.context() as patch, pytest.raises(ggmlkit.Error, match=r"No space.*goes on"):
        patch.setattr(np, "savez", full)
        ggmlkit.convert(WISP, out, to="gguf", **SHORT)
    assert written(WISP, out, "gguf", **SHORT).read_bytes() == wanted
    assert calls["round_stage"] == 2 * whole + 1


def test_after_a_late_refusal_nothing_is_computed_again(calls, out):
    with pytest.raises(ggmlkit.Error, match="goes on"):
        ggmlkit.convert(WISP, out, to="gguf", stage_progress=lambda *_: out.touch(), **SHORT)
    before = dict(calls)
    resumed = written(WISP, out, "gguf", force=True, **SHORT).read_bytes()
    assert calls == before
    assert resumed == clean_bytes(WISP, out)


def test_a_second_conversion_does_not_share_the_folder(out):
    def second(*step):
        with pytest.raises(ggmlkit.Error, match="another conversion"):
            ggmlkit.convert(WISP, out, to="gguf", **SHORT)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ggmlkit.convert(WISP, out, to="gguf", stage_progress=second, **SHORT)
    gc.collect()  # on Windows a temporary file has a name for as long as it is mapped
    assert not [*out.parent.iterdir()]


def test_the_users_own_files_in_that_folder_stay(out):
    folder_of(out).mkdir()
    (folder_of(out) / "notes.txt").write_text("mine")
    written(WISP, out, "gguf", **SHORT)
    assert [file.read_text() for file in folder_of(out).iterdir()] == ["mine"]
