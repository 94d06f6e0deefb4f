"""What --verify says of llama.cpp.

Each command that it gives is run. `make peers` asks llama.cpp itself.
"""

import re

import numpy as np
import oslex
import pytest
from support import CHATML, FIXTURES, bpe_tokenizer, by_another, like, logits_of, written

import ggmlkit


@pytest.fixture(params=["llama-yarn", "qwen3"])
def sound(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "FILE").write_text(CHATML)
    model = like(request.param, bpe_tokenizer(tmp_path / "ORIGINAL_FOLDER"), context_length=2048)
    return written(model, tmp_path / "my model's folder" / "m.gguf")


def tokens_with_another_end(path):
    return [
        token.replace("<|im_end|>", "<|done|>") for token in ggmlkit.load(path).vocabulary.tokens
    ]


FAULTS = {
    "lacks the key .*context_length": lambda path: {"{}.context_length": None},
    "lacks the key tokenizer.ggml.merges": lambda path: {"tokenizer.ggml.merges": None},
    "block_count is no uint32": lambda path: {
        "{}.block_count": np.int64(ggmlkit.load(path).config["layer_count"])
    },
    "block_count is 9": lambda path: {"{}.block_count": np.uint32(9)},
    "block_count is 1": lambda path: {"{}.block_count": np.uint32(1)},
    "block_count is missing": lambda path: {"{}.block_count": None},
    "head_count_kv is 4": lambda path: {"{}.attention.head_count_kv": np.uint32(4)},
    "feed_forward_length is 7.*": lambda path: {
        "{}.feed_forward_length": np.uint32(7),
        "{}.block_count": np.uint32(7),
    },
    "no pre-tokenizer newest": lambda path: {"tokenizer.ggml.pre": "newest"},
    "does not compile": lambda path: {"tokenizer.chat_template": "{% if %}"},
    "no stop token": lambda path: {
        "tokenizer.ggml.tokens": tokens_with_another_end(path),
        "tokenizer.ggml.eos_token_id": np.uint32(0),
        "tokenizer.chat_template": CHATML.replace("<|im_end|>", "<|done|>"),
    },
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_comes_with_a_command_that_mends_it(cause, sound, cli):
    architecture = ggmlkit.load(sound).architecture
    broken = by_another(
        sound, **{key.format(architecture): value for key, value in FAULTS[cause](sound).items()}
    )
    try:
        said = "\n".join(ggmlkit.verify(broken))
    except ggmlkit.DamagedError as error:
        said = str(error)
    assert re.search(cause, said)
    assert ("does not load" in said) == (cause not in ("does not compile", "no stop token"))
    assert cli("inspect", broken, "--key", "general.architecture").out == architecture
    cli(*oslex.split(re.search("(?i)mend it with: ggmlkit (.*)", said)[1]))
    assert cli("inspect", "mended.gguf", "--verify", "--json").json["llama_cpp"] == {
        "loads": True,
        "faults": [],
    }
    assert (logits_of("mended.gguf") == logits_of(sound)).all()


def test_the_verdict_in_words(sound, cli):
    assert "today's loads it" in cli("inspect", sound, "--verify").prose
    shown = cli(
        "inspect", by_another(sound, **{"tokenizer.ggml.pre": "newest"}), "--verify", status=1
    )
    assert "today's does not load it" in shown.prose
    assert re.search(r"(?m)^ +ggmlkit convert .* ORIGINAL_FOLDER$", shown.out)
    assert (
        "does not know all"
        in cli("inspect", by_another(sound, **{"general.architecture": "new"}), "--verify").prose
    )
    assert (
        "lacks this architecture" in cli("inspect", FIXTURES / "nanochat-v1.gguf", "--verify").prose
    )


@pytest.mark.parametrize(("sample", "usual"), [("gpt-oss", 128), ("gemma4", 512)])
def test_a_window_that_the_family_cannot_lack_is_assumed_aloud(sample, usual, tmp_path):
    path = written(like(sample, bpe_tokenizer(tmp_path / "tokenizer")), tmp_path / "m.gguf")
    broken = by_another(path, **{f"{sample}.attention.sliding_window": None})
    assert ggmlkit.load(broken, canonical=True).config["sliding_window"] == usual
    assert "sliding_window" in " ".join(ggmlkit.load(broken, canonical=True).notes)
    with pytest.raises(ggmlkit.DamagedError, match=r"does not load.*lacks the key .*sliding_w"):
        ggmlkit.verify(broken)


@pytest.mark.parametrize("cause", FAULTS)
def test_the_summary_says_that_llama_cpp_runs_it_only_if_it_loads(cause, sound):
    assert "llama.cpp" in ggmlkit.inspect(sound)["runs_with"]
    architecture = ggmlkit.load(sound).architecture
    keys = {key.format(architecture): value for key, value in FAULTS[cause](sound).items()}
    report = ggmlkit.inspect(ggmlkit.load(by_another(sound, **keys), canonical=False))
    loads = cause in ("does not compile", "no stop token")
    assert any("llama.cpp" in program for program in report["runs_with"]) == loads
    assert bool(re.search(f"does not load it: .*{cause}", " ".join(report["notes"]))) != loads
