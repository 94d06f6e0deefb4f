from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from support import HELDOUT, HF, NANOCHAT, llama, written

import ggmlkit


def log_probabilities(path, window):
    logits = ggmlkit.Model(ggmlkit.load(path), "numpy").logits(window).astype(np.float64)[16:-1]
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def test_the_figures_follow_their_definitions(cli, out):
    written(HF, out, "ggml", outtype="q4_0")
    flags = [
        "--perplexity",
        HELDOUT,
        "-c",
        32,
        "--chunks",
        3,
        "--against",
        HF,
        "--backend",
        "numpy",
        "--json",
    ]
    report = cli("eval", out, *flags).json
    ids = ggmlkit.Tokenizer(ggmlkit.load(HF).vocabulary).encode(HELDOUT.read_text(), bos=True)
    windows = [[1, *ids[start + 1 : start + 32]] for start in (0, 32, 64)]
    ours, theirs = (
        np.concatenate([log_probabilities(path, window) for window in windows])
        for path in (out, HF)
    )
    surprise = -ours[np.arange(45), np.concatenate([window[17:] for window in windows])]
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
    wanted = {
        "perplexity": np.exp(surprise.mean()),
        "stderr": np.exp(surprise.mean()) * surprise.std(ddof=1) / np.sqrt(45),
        "kl_mean": divergence.mean(),
        "kl_p99": np.percentile(divergence, 99),
        "top1_agreement": (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean(),
    }
    assert {key: report[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)


def test_models_with_different_vocabularies_are_not_compared(cli):
    ran = cli(
        "eval", HF, "--perplexity", HELDOUT, "--against", NANOCHAT, "--backend", "numpy", status=1
    )
    assert "different vocabularies" in ran.err


def test_a_text_shorter_than_a_window_is_refused():
    with pytest.raises(ggmlkit.Error, match="one window needs 256"):
        ggmlkit.perplexity(ggmlkit.Model(ggmlkit.load(HF), "numpy"), "Too short.")


def test_bench_reports_both_rates(cli, monkeypatch):
    monkeypatch.setattr(
        "ggmlkit.inference.speed.time", SimpleNamespace(perf_counter=count(step=2).__next__)
    )
    report = cli("eval", HF, "--bench", "--json").json
    assert report == {"backend": "jit", "prompt_tps": 256 / 2, "decode_tps": 64 / 2}


def test_logits_are_saved_without_a_tokenizer(cli, out):
    model = written(llama(tokenizer=None), out, "gguf")
    cli(
        "eval",
        model,
        "--tokens",
        "1,2,3",
        "--save-logits",
        out.with_suffix(".npy"),
        "--backend",
        "numpy",
    )
    saved = ggmlkit.Model(llama(), "numpy").logits([1, 2, 3])
    np.testing.assert_array_equal(np.load(out.with_suffix(".npy")), saved, strict=True)
    assert "--tokenizer" in cli("eval", model, "-i", "Hi", status=1).err
