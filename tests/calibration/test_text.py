import numpy as np
import pytest
from support import FAMILIES, HELDOUT, NANOCHAT, SAMPLES, WISP

import ggmlkit
from ggmlkit import graph
from ggmlkit.architectures import build_graph
from ggmlkit.calibration import text
from ggmlkit.graph.backend import Batch


@pytest.mark.parametrize("backend", ["numpy", "jit"])
@pytest.mark.parametrize("path", [NANOCHAT, *(FAMILIES / sample for sample in SAMPLES)], ids=lambda path: path.name)
def test_sequences_run_abreast_as_they_do_alone(path, backend):
    checkpoint = ggmlkit.load(path, canonical=True)
    tokens = np.random.default_rng(0).integers(checkpoint.config["vocab_size"], size=(3, 24))
    bound = graph.bind(build_graph(checkpoint), backend, 2, 3)
    cache = bound.new_cache(3)
    cache.reserve(0, 24)
    for position in range(24):
        previous = tokens[:, position - 1].tolist() if position else [-1] * 3
        logits = bound.run(Batch(tokens[:, position].tolist(), previous, position, 3, cache, 24, abreast=True))
    alone = [ggmlkit.Model(checkpoint, "numpy").logits(row.tolist())[-1] for row in tokens]
    assert np.abs(logits - alone).max() < 1e-3


def test_windows_come_from_all_over_a_text():
    checkpoint, words = ggmlkit.load(WISP), HELDOUT.read_text("utf-8")
    windows = text.from_text(checkpoint, "a " * len(words) + words, 6, 32)
    decoded = [ggmlkit.Tokenizer(checkpoint.vocabulary).decode(row.tolist()) for row in windows]
    assert windows.shape == (6, 32)
    assert set(decoded[0]) <= set("a ")
    assert decoded[-1].strip()[2:-2] in words


@pytest.mark.parametrize("saved", [lambda b: b"\xef\xbb\xbf" + b, lambda b: b.replace(b"\n", b"\r\n")])
def test_a_text_as_people_save_it_gives_the_same_file(saved, tmp_path):
    (tmp_path / "saved.txt").write_bytes(saved(HELDOUT.read_bytes()))
    for name, path in (("a", HELDOUT), ("b", tmp_path / "saved.txt")):
        ggmlkit.convert(WISP, tmp_path / name / "m.gguf", outtype="q4_0", calibrate=path, calibration_tokens=512)
    assert (tmp_path / "a/m.gguf").read_bytes() == (tmp_path / "b/m.gguf").read_bytes()
