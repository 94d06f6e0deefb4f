"""The examples in the README and the docs run, and print what they show.

A `console` block runs as it stands. In an `sh` block or a table the names are the reader's own, and
a small model stands in for them.
"""

import doctest
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import FIXTURES, ROOT, bpe_tokenizer, llama, lora_pairs, peft_folder, written

import ggmlkit

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LLAMA_SERVER = "http://localhost:8080"
OLLAMA = "http://localhost:11434/tuned"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    queries = {f"model.layers.{layer}.self_attn.q_proj": (576, 576) for layer in range(30)}
    peft_folder(tmp_path / "my-adapter", lora_pairs(queries))  # for SmolLM2
    monkeypatch.chdir(tmp_path)
    folders = Path(sys.executable).parent, ROOT / ".peers" / "llama" / "bin", os.environ["PATH"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))


def outline(text):
    """Measured fractions vary with the processor, and some notes appear only once."""
    return re.sub(r"\d+\.\d+", "#", re.sub(r"(?m)^(note: compiling|speed:).*\n", "", text)).split()


def run(command):
    brief = command.replace("--calibrate auto", "--calibrate auto --calibration-effort low")
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "errors": "replace"}
    return subprocess.run(brief, shell=True, **options)


def patterns(page):
    text = page.read_text()
    lines = "".join(re.findall(r"(?s)```sh\n(.*?)```", text)).splitlines()
    lines += re.findall(r"\| `(ggmlkit [^`]*)` \|", text)
    return [line for line in lines if not line.startswith("make ")]  # .ci/run runs those


@pytest.fixture
def own_files(tmp_path):
    """A model with a chat template, an adapter for it, and the fine-tune as a folder and a GGUF."""
    tokenizer = bpe_tokenizer(tmp_path / "tokenizer")
    base = written(llama(tokenizer=tokenizer, embedding_length=256), tmp_path / "BASE", "hf")
    pairs = lora_pairs({"model.layers.0.self_attn.q_proj": (256, 256)})
    adapter = peft_folder(tmp_path / "ADAPTER", pairs, base_model_name_or_path=str(base))
    for name in ("my-model", "my-fine-tune"):
        written(ggmlkit.load(base, lora=adapter), tmp_path / name, "hf")
    gguf = tmp_path / "tuned.gguf"
    return lambda: written(tmp_path / "my-model", gguf, outtype="q8_0", modelfile=True)


@pytest.mark.parametrize("command", [line for page in PAGES for line in patterns(page)])
def test_patterns(command, own_files, request):
    if not command.startswith("ggmlkit convert BASE"):
        own_files()
    with ExitStack() as servers:
        if LLAMA_SERVER in command:
            url = servers.enter_context(request.getfixturevalue("llama_server")("tuned.gguf"))
            command = command.replace(LLAMA_SERVER, url)
        if OLLAMA in command:
            command = command.replace(OLLAMA, request.getfixturevalue("ollama").create("Modelfile"))
        done = run(command)
    assert done.returncode == 0, done.stderr + done.stdout


@each_page
def test_examples(page):
    for block in re.findall(r"(?s)```console\n(.*?)```", page.read_text()):
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
            done = run(command)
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


@each_page
def test_quoted_code_is_the_sources(page):
    sources = [path.read_text() for path in (ROOT / "ggmlkit").rglob("*.py")]
    for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text()):
        assert any(block in source for source in sources), block
