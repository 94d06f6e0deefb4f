"""Whatever stops a conversion, the input and any earlier output are intact, and nothing is left
half written.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    HF,
    IS_WINDOWS,
    META,
    NANOCHAT,
    bpe_tokenizer,
    contents,
    copied,
    llama,
    symlink,
    written,
)

import ggmlkit

OUTPUTS = {
    "one file": ["--to", "gguf"],
    "parts": ["--to", "ggml", "--parts", "2"],
    "a folder": ["--to", "hf", "--parts", "2"],
    "with a tokenizer": ["--to", "llama2c-v0"],
}
# The command, with a fault that strikes once some tensors have been written.
SABOTAGED = """
import itertools, os, signal, sys
from ggmlkit.cli import main
from ggmlkit.formats.writing.output import Stream

fault, read, calls = sys.argv.pop(1), Stream._read, itertools.count()
if fault == "full disk":
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

def struck(stream, tensor, piece):
    if next(calls) == 25 and fault.startswith("SIG"):
        os._exit(9) if fault == "SIGKILL" else signal.raise_signal(getattr(signal, fault))
    return read(stream, tensor, piece)

Stream._read = struck
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main())
"""
STATUSES = {"full disk": 1, "SIGINT": 130, "SIGTERM": 143, "SIGKILL": 9}
if IS_WINDOWS:  # it has no limit on a file's size
    del STATUSES["full disk"]


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("fault", STATUSES)
@pytest.mark.parametrize("earlier", [False, True], ids=["new", "replacing"])
def test_a_fault_loses_nothing(output, fault, earlier, out, cli):
    if earlier:
        cli("convert", written(llama(), out.parents[1] / "other.gguf"), out, *OUTPUTS[output])
    before = contents(out.parent)
    command = [
        sys.executable,
        "-c",
        SABOTAGED,
        fault,
        "convert",
        HF,
        out,
        *OUTPUTS[output],
        "--force",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == STATUSES[fault], done.stderr
    assert "Traceback" not in done.stderr
    for hidden in out.parent.rglob(".ggmlkit-partial-*") if fault == "SIGKILL" else ():
        shutil.rmtree(hidden)
    assert contents(out.parent) == before
    assert out.exists() == earlier


@pytest.mark.parametrize("failing", range(4))
def test_a_rename_that_fails_halfway_is_undone(failing, out, monkeypatch):
    written(llama(), out, "ggml", parts=2)
    before, rename, calls = contents(out.parent), Path.replace, iter(range(99))

    def unreliable(path, target):
        if next(calls) == failing:
            raise PermissionError(13, "Permission denied")
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(ggmlkit.Error, match="Nothing was changed"):
        ggmlkit.convert(HF, out, to="ggml", parts=2, force=True)
    assert contents(out.parent) == before


def test_free_space_is_checked_first(out, monkeypatch):
    usage = shutil.disk_usage(out.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ggmlkit.Error, match=r"needs [\d,]+ bytes and .* has 1,000 free"):
        ggmlkit.convert(HF, out, to="gguf")


@pytest.mark.parametrize("output", OUTPUTS)
def test_an_existing_output_needs_force(output, out, cli):
    cli("convert", HF, out, *OUTPUTS[output])
    before = contents(out.parent)
    assert "--force" in cli("convert", HF, out, *OUTPUTS[output], "--outtype", "f32", status=1).err
    assert contents(out.parent) == before


def test_force_leaves_no_stale_part_and_spares_other_files(out):
    written(llama(), out, "hf", parts=3).joinpath("README.md").write_text("mine")
    written(HF, out, "hf", force=True)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (out / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    "alias", ["itself", "a symbolic link", "a hard link", "a part", "its folder"]
)
def test_an_input_is_never_overwritten_even_with_force(alias, out):
    source, target, to = written(llama(), out, "ggml", parts=2), out.with_name("alias"), "gguf"
    if alias.endswith("link"):
        (symlink if "symbolic" in alias else Path.hardlink_to)(target, source)
    elif alias == "its folder":
        source, target, to = (folder := copied(HF, out.parent)), folder, "hf"
    else:
        target = out.with_name("out.1") if alias == "a part" else out
    before = contents(out.parent)
    with pytest.raises(ggmlkit.Error, match="never overwritten"):
        ggmlkit.convert(source, target, to=to, force=True)
    assert contents(out.parent) == before


def test_a_tokenizers_side_files_are_inputs_too(out, tmp_path):
    before = contents(written(llama(tokenizer=bpe_tokenizer(tmp_path / "source")), out, "hf"))
    assert {path.name for path in ggmlkit.load(out).files} == {path.name for path in before}


@pytest.mark.parametrize(
    ("present", "source", "to"), [(HF, META, "torch"), (META, HF, "hf"), (NANOCHAT, HF, "hf")]
)
def test_force_never_mixes_two_models_in_a_folder(present, source, to, tmp_path):
    before = contents(folder := copied(present, tmp_path))
    with pytest.raises(ggmlkit.Error, match="holds another model"):
        ggmlkit.convert(source, folder, to=to, force=True)
    assert contents(folder) == before


def test_force_never_removes_other_training_steps(tmp_path):
    (folder := copied(NANOCHAT, tmp_path)).joinpath("model_000900.pt").write_text("a later step")
    with pytest.raises(ggmlkit.Error, match=r"model_000900\.pt"):
        ggmlkit.convert(NANOCHAT, folder, to="torch", force=True)


@pytest.mark.parametrize(("to", "name"), [("ggml", "m.bin"), ("gguf", "m.gguf")])
def test_force_removes_only_the_earlier_outputs_parts_and_says_so(to, name, out):
    (path := out.with_name(name)).with_name(f"{name}.4").write_text("mine")
    ggmlkit.convert(llama(kv_head_count=4), path, to=to, parts=4)
    result = ggmlkit.convert(llama(kv_head_count=4), path, to=to, parts=2, force=True)
    assert set(out.parent.iterdir()) == {*result.files, path.with_name(f"{name}.4")}
    assert "went too" in result.warnings[-1]


def test_when_even_undoing_fails_the_earlier_files_are_kept(out, monkeypatch):
    written(llama(), out, "ggml", parts=2)
    before, rename, calls = contents(out.parent), Path.replace, iter(range(99))

    def failing(path, target):
        if next(calls) >= 2:
            raise OSError(28, "No space left on device")
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(ggmlkit.Error, match=r"is in .*ggmlkit-earlier"):
        ggmlkit.convert(HF, out, to="ggml", parts=2, force=True)
    assert list(contents(out.parent).values()) == list(before.values())


def test_a_file_that_appears_meanwhile_is_not_replaced(out):
    with pytest.raises(ggmlkit.Error, match="already exists"):
        ggmlkit.convert(HF, out, to="gguf", progress=lambda *_: out.write_text("mine"))
    assert out.read_text() == "mine"
