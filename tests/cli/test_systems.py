"""What differs from system to system: paths, encodings, an empty input and open files."""

import ctypes
import os
import subprocess
import sys

import pytest
from support import DEMO, HF, IS_WINDOWS, NANOCHAT, contents, copied, llama, written

import ggmlkit

IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")


def command(*words, **environment):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "env": os.environ | environment}
    done = subprocess.run([sys.executable, "-m", "ggmlkit", *map(str, words)], **options)
    assert done.returncode == 0, done.stderr
    return done


def test_the_null_device_is_no_terminal():
    done = command("eval", NANOCHAT, "--chat", "-i", "Hello", "--max-tokens", 4, "-t", 0)
    assert done.stdout.strip()
    assert b"/help" not in done.stderr


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii"])
def test_output_is_utf_8_whatever_the_code_page(encoding):
    words = ["eval", DEMO, "-i", "naïve 日本 🙂", "--max-tokens", 1, "--backend", "numpy"]
    assert "naïve 日本 🙂" in command(*words, PYTHONIOENCODING=encoding).stdout.decode()


@pytest.mark.parametrize("name", ["Zoë's модели 日本", "long"])
def test_paths(name, cli, tmp_path):
    home = tmp_path / name
    # Wine cannot resolve a path beyond Windows' old limit of 260. The hidden files still pass it.
    while name == "long" and len(str(home)) < (400, 230)[IS_WINE]:
        home /= "a name"
    home.mkdir(parents=True)
    source = copied(HF, home)
    gguf = home / "модель.gguf"
    calibrating = ["--calibrate", "auto", "--calibration-tokens", 256]
    cli("convert", source, gguf, "--outtype", "q8_0", *calibrating, "--modelfile", "--card")
    cli("convert", gguf, home / "назад", "--to", "hf", "--check")
    assert gguf.name in (home / "Modelfile").read_text("utf-8")
    assert cli("inspect", gguf, "--verify", "--json").json["files"] == [str(gguf)]


@pytest.mark.parametrize("to", ["gguf", "hf"])
def test_a_file_that_is_mapped_is_replaced_or_else_stays_whole(to, out):
    opened = ggmlkit.load(written(llama(), out, to))
    values, before = opened.tensors["output.weight"].numpy(), contents(out.parent)
    if IS_WINDOWS:
        with pytest.raises(ggmlkit.Error, match="has it open"):
            written(HF, out, to, force=True)
        assert contents(out.parent) == before
    else:
        written(HF, out, to, force=True)
    assert (opened.tensors["output.weight"].numpy() == values).all()
    del opened
    written(HF, out, to, force=True)
    assert ggmlkit.load(out).config["layer_count"] == 3
