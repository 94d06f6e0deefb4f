"""The same result wherever and however the command is run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import DEMO, HELDOUT, HF, bpe_tokenizer, copied, llama, written

import ggmlkit

COMMAND = [sys.executable, "-m", "ggmlkit"]
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.mark.parametrize("encoding", ["utf-8", *ENCODINGS])
@pytest.mark.parametrize("to", ["hf", "torch"])
def test_json_may_be_saved_by_any_editor(encoding, to, out, tmp_path):
    before = ggmlkit.load(
        written(llama(tokenizer=bpe_tokenizer(tmp_path / "source")), out, to, parts=2)
    )
    for path in out.glob("*.json"):
        path.write_text(path.read_text("utf-8") + "\n", encoding, newline="\r\n")
    after = ggmlkit.load(out)
    assert (after.config, after.vocabulary) == (before.config, before.vocabulary)
    assert ggmlkit.Tokenizer(after.vocabulary).encode("né") == ggmlkit.Tokenizer(
        before.vocabulary
    ).encode("né")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_text_file_may_be_too_and_keeps_its_line_ends(encoding, cli, out):
    out.write_bytes("One\r\nnaïve\n".encode(encoding))
    common = ["eval", HF, "--max-tokens", 0, "--json", "--backend", "numpy"]
    assert cli(*common, "-f", out).json == cli(*common, "-i", "One\r\nnaïve\n").json


def test_text_in_a_code_page_is_refused_rather_than_guessed(cli, out):
    out.write_bytes(HELDOUT.read_bytes() + "naïve".encode("cp1252"))
    assert (
        "Save it as UTF-8"
        in cli("eval", HF, "--perplexity", out, "--backend", "numpy", status=1).err
    )


@pytest.mark.parametrize(
    "locale",
    [
        {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"},
        {"PYTHONIOENCODING": "cp1252"},
    ],
)
def test_odd_paths_and_text_work_in_any_locale(locale, tmp_path):
    (folder := tmp_path / "my modèles 日本").mkdir()
    source, target = copied(HF, folder), folder / "ünï code.gguf"
    for arguments in (
        ["convert", source, target],
        ["eval", target, "-i", "日本 é", "-n", "12", "--backend", "numpy"],
    ):
        done = subprocess.run([*COMMAND, *arguments], env=os.environ | locale, capture_output=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout.decode().startswith("日本 é")


def test_reading_writes_nothing_beside_the_model(cli, tmp_path):
    folder = copied(HF, tmp_path)
    before = folder.stat().st_mtime_ns
    cli("inspect", folder, "--verify")
    cli("eval", folder, "-n", 3)
    assert folder.stat().st_mtime_ns == before


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    package = shutil.copytree(
        Path(ggmlkit.__file__).parent,
        tmp_path / "ggmlkit",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    blocked = package / "jit" / "__pycache__"
    blocked.touch()  # unlike permissions, a file stops root too
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "GGMLKIT_CACHE_DIR"), str(blocked))
    program = (
        "import numpy as np, ggmlkit; from ggmlkit.jit.kernels import encoders; from ggmlkit.quant "
        "import F16, F32;out = np.zeros(16, 'f2'); encoders.encode(out, F16, np.ones(16, 'f4'), "
        "F32, 16);print(ggmlkit.__file__, out.sum())"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | homes, capture_output=True
    )
    assert done.stdout.decode().strip() == f"{package / '__init__.py'} 16.0", done.stderr


@pytest.mark.parametrize(
    "arguments", [["inspect", DEMO, "--vocab"], ["eval", HF, "--backend", "numpy"]], ids=str
)
def test_a_closed_pipe_ends_quietly(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, *arguments], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_results_go_to_stdout_and_notes_to_stderr_unless_quiet(cli):
    arguments = ["eval", DEMO, "-i", "-ROMEO:", "-n", 12, "-t", 0, "--backend", "numpy"]
    loud, quiet = cli(*arguments), cli(*arguments, "--quiet")
    assert loud.out == quiet.out
    assert loud.out.startswith("-ROMEO:")
    assert "note: assumed" in loud.err
    assert quiet.err == ""


def test_the_version_is_printed(cli):
    assert cli("--version").out == f"ggmlkit {ggmlkit.__version__}\n"
