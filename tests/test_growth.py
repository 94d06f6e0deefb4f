"""Work and memory follow what was asked for."""

import tracemalloc

import numpy as np
import pytest
from support import DEMO, HELDOUT, with_files, written

import ggmlkit
from ggmlkit.text.sampling import Sampler, Sampling


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_vector_goes_piece_by_piece(tmp_path, out):
    values = (np.arange((1 << 23) + 3) % 1000).astype("f2")
    path = with_files(tmp_path, {"w": values}, "long.safetensors") / "long.safetensors"
    result, converting = peak_of(
        lambda: written(path, out, "hf", outtype="f32", threads=1) / "model.safetensors"
    )
    (report, changes), reading = peak_of(
        lambda: (ggmlkit.inspect(path, stats=True), ggmlkit.diff(path, result))
    )
    assert max(converting, reading) < 4 * values.size
    assert report["tensors"][0]["mean"] == pytest.approx(values.mean(dtype="f8"))
    assert changes["tensors"][0]["error"] == 0
    assert np.array_equal(ggmlkit.load(result).tensors["w"].numpy(), values)


def test_the_first_chunks_need_only_the_beginning(monkeypatch):
    model, text, lengths = ggmlkit.Model(ggmlkit.load(DEMO), "numpy"), HELDOUT.read_text(), []
    wanted, encode = (
        ggmlkit.perplexity(model, text[:600], context=64, chunks=2),
        ggmlkit.Tokenizer.encode,
    )
    monkeypatch.setattr(
        ggmlkit.Tokenizer,
        "encode",
        lambda self, text, **k: lengths.append(len(text)) or encode(self, text, **k),
    )
    assert ggmlkit.perplexity(model, text * 100, context=64, chunks=2) == wanted
    assert sum(lengths) < len(text)


def test_a_penalty_on_the_whole_history_is_one_on_a_window_as_long():
    samplers = [
        Sampler(Sampling(seed=1, repeat_penalty=3, repeat_last_n=last)) for last in (-1, 999)
    ]
    for history in ([1, 2], [7]):
        for sampler in samplers:
            sampler.begin()
        for logits in np.random.default_rng(0).normal(0, 3, (30, 40)).astype("f4"):
            whole, windowed = (sampler(logits, history) for sampler in samplers)
            assert whole == windowed
            history.append(whole)


@pytest.mark.parametrize("penalty", [1e-45, 1e38])
def test_a_penalty_that_overflows_still_gives_a_token(penalty):
    logits = np.array([9, -9, 1], "f4")
    assert Sampler(Sampling(repeat_penalty=penalty, temperature=0.01))(logits, [0, 1]) == (
        0 if penalty < 1 else 2
    )
