"""Installing as a user would, into clean environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from support import DEMO, ROOT


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def installed(folder, *requirements):
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    run(folder / "env" / "bin" / "pip", "install", "-q", *requirements, cwd=folder)
    return folder / "env" / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "ggmlkit", folder / "ggmlkit")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ".", cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_marked_as_typed(wheel):
    assert "ggmlkit/py.typed" in zipfile.ZipFile(wheel).namelist()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_all_three_commands_work(source, wheel, tmp_path):
    command = (
        installed(tmp_path, wheel if source == "wheel" else f"git+{ROOT.as_uri()}") / "ggmlkit"
    )
    run(command, "convert", DEMO, "demo.gguf", cwd=tmp_path)
    assert "GGUF version 3" in run(command, "inspect", "demo.gguf", "--verify", cwd=tmp_path)
    said = json.loads(
        run(
            command,
            "eval",
            "demo.gguf",
            "--chat",
            "-i",
            "Hi",
            "--max-tokens",
            4,
            "--json",
            cwd=tmp_path,
        )
    )
    assert said["backend"] == "jit"


@pytest.mark.skipif(
    sys.version_info >= (3, 13), reason="the oldest dependencies have no wheels for this Python"
)
def test_the_tests_pass_on_the_oldest_allowed_dependencies(wheel, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest = [
        need.replace(">=", "==")
        for need in project["dependencies"] + project["optional-dependencies"]["plot"]
    ]
    programs = installed(tmp_path, wheel, *oldest, "hypothesis", "pytest", "pytest-xdist")
    for name in ("tests", "fixtures", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    tests = os.environ.get("OLDEST_TESTS", "tests").split()
    assert " passed" in run(
        programs / "pytest",
        "-q",
        "-n",
        "auto",
        "--dist",
        "worksteal",
        "--basetemp",
        "scratch",
        *tests,
        cwd=tmp_path,
    )
