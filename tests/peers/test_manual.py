"""The examples in the README and the docs run, and print what they show."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import FIXTURES, ROOT, lora_pairs, peft_folder

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    queries = {f"model.layers.{layer}.self_attn.q_proj": (576, 576) for layer in range(30)}
    peft_folder(tmp_path / "my-adapter", lora_pairs(queries))  # for SmolLM2
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def outline(text):
    """Measured fractions vary with the processor, and some notes appear only once."""
    return re.sub(r"\d+\.\d+", "#", re.sub(r"(?m)^(note: compiling|speed:).*\n", "", text)).split()


@each_page
def test_examples(page):
    for block in re.findall(r"(?s)```console\n(.*?)```", page.read_text()):
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
            brief = command.replace("--calibrate auto", "--calibrate auto --calibration-effort low")
            done = subprocess.run(
                brief, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True
            )
            assert done.returncode == ("error:" in shown or "To mend it:" in shown), done.stderr
            assert not shown or outline(done.stderr + done.stdout) == outline(shown), command
    failed, attempted = doctest.testfile(str(page), module_relative=False)
    assert not failed
    assert attempted or "```pycon" not in page.read_text()


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (target or page.name)).read_text()
        titles = [re.sub(r"[^\w -]", "", title) for title in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in titles]
