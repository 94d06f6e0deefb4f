"""Tests against programs that we did not write, and on real models. `make peers` installs those."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest
from support import ROOT, SMOLLM

import ggmlkit

PROGRAMS = os.pathsep.join(
    [
        *(str(ROOT / ".peers" / name / "bin") for name in ("llama", "whisper", "ollama")),
        os.environ["PATH"],
    ]
)


@pytest.fixture(scope="session")
def peer():
    def run(program, *arguments):
        path = shutil.which(program, path=PROGRAMS)
        assert path, f"{program} is missing: run `make peers`"
        done = subprocess.run(
            [path, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=900
        )
        out, err = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
        assert done.returncode == 0, err[-2000:]
        return out, err

    return run


@pytest.fixture(scope="session")
def loads_in_llama_cpp(peer):
    def loads(path):
        with suppress(AssertionError):
            return bool(peer("llama-debug", "-m", path, "-p", "a", "-c", 256, "-t", 1))
        return False

    return loads


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """SmolLM2 as a GGUF of some type, made once."""
    folder = tmp_path_factory.mktemp("smollm")

    def converted(outtype):
        path = folder / f"{outtype}.gguf"
        return path if path.exists() else ggmlkit.convert(SMOLLM, path, outtype=outtype).files[0]

    return converted
