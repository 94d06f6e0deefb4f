from collections import Counter

import numpy as np
import pytest
from support import HF, WISP, by_another, copied, edit_json, written

import ggmlkit
from ggmlkit.formats.gguf.container import typed
from ggmlkit.text.sampling import Sampler, Sampling
from ggmlkit.text.stopping import StopStrings

LOGITS = np.log(np.array([0.05, 0.5, 0.15, 0.3], np.float32))


@pytest.fixture(scope="module")
def model():
    return ggmlkit.Model(ggmlkit.load(WISP), "numpy")


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.05, 0.5, 0.15, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.0025, 0.25, 0.0225, 0.09]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.85}, [0, 0.5, 0.15, 0.3]),
        ({"min_p": 0.5}, [0, 0.5, 0, 0.3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),  # top-p sees what top-k has left, renormalised
        ({"repeat_penalty": 2}, [0.05, 0.25, 0.15, 0.09]),
        ({"repeat_penalty": 2, "repeat_last_n": 1}, [0.05, 0.5, 0.15, 0.09]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(settings, shares):
    sampler = Sampler(Sampling(**{"top_p": 1, "seed": 7} | settings))
    counts = Counter(sampler(LOGITS, [1, 3]) for _ in range(3000))
    assert all(shares[token] for token in counts)
    np.testing.assert_allclose(
        [counts[token] / 3000 for token in range(4)], np.divide(shares, sum(shares)), atol=0.03
    )


@pytest.mark.parametrize(
    "setting", [{"top_k": -1}, {"min_p": 2}, {"temperature": float("nan")}, {"heat": 1}]
)
def test_an_impossible_setting_is_named(setting, model):
    with pytest.raises(ggmlkit.UsageError, match=next(iter(setting))):
        model.generate("a", **setting)


@pytest.mark.parametrize(
    ("name", "value"), [("top_k", -1), ("min_p", 2), ("temperature", float("nan"))]
)
def test_an_impossible_default_is_laid_to_the_model_and_can_be_replaced(name, value, tmp_path, out):
    folder = copied(HF, tmp_path)
    edit_json(folder / "generation_config.json", **{name: value})
    for path in (folder, written(folder, out, "gguf")):
        model = ggmlkit.Model(ggmlkit.load(path), "numpy")
        with pytest.raises(ggmlkit.UsageError, match=f"model's own default for {name}"):
            model.generate("a")
        assert "".join(model.generate("a", max_tokens=3, seed=1, **{name: 1}))


@pytest.mark.parametrize(
    ("value", "to"), [("nan", "gguf"), ("1e30", "gguf"), ("nan", "hf"), ("inf", "hf")]
)
def test_a_top_k_that_the_target_cannot_hold_is_named(value, to, tmp_path, out):
    source = copied(HF, tmp_path)
    edit_json(source / "generation_config.json", top_k=float(value))
    if to != "gguf":
        source = by_another(
            written(HF, tmp_path / "sound", "gguf"),
            **{"general.sampling.top_k": typed(float(value))},
        )
    with pytest.raises(ggmlkit.DamagedError, match="sampling defaults: top_k is"):
        ggmlkit.convert(source, out, to=to)


def test_the_same_seed_gives_the_same_text(model):
    first, again, other = (
        "".join(model.generate("The", max_tokens=20, seed=seed)) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("pieces", "text", "found"),
    [
        (["ab", "S", "TO", "Pcd"], "ab", True),
        (["aST", "Ob"], "aSTOb", False),
        (["aSTO"], "aSTO", False),
    ],
)
def test_a_stop_string_may_arrive_in_pieces(pieces, text, found):
    stop = StopStrings(["STOP"])
    assert ("".join(stop.cut(pieces)), stop.found) == (text, found)


def test_whichever_limit_comes_first_ends_the_text(model):
    prompt = [1, 300, 301]
    for limits, count in (({"max_tokens": 5, "steps": 20}, 5), ({"max_tokens": 50, "steps": 6}, 4)):
        generation = model.generate(prompt, temperature=0, **limits)
        list(generation)
        assert (len(generation.tokens), generation.stopped_by) == (count, "length")
    whole, stopped = (
        model.generate(prompt, temperature=0, max_tokens=30, stop=stop) for stop in ((), ",")
    )
    assert "".join(stopped) == "".join(whole).partition(",")[0]
    assert stopped.stopped_by == "stop_text"


@pytest.mark.parametrize("temperature", [0, 1])
def test_suppressed_tokens_travel_and_are_never_chosen(temperature, tmp_path, out):
    def sampled(path):
        model = ggmlkit.Model(ggmlkit.load(path), "numpy")
        return set(
            model.generate_many(["ROMEO:"], max_tokens=30, temperature=temperature, seed=1)[
                0
            ].tokens
        )

    folder, usual = copied(HF, tmp_path), sorted(sampled(HF))
    edit_json(folder / "generation_config.json", suppress_tokens=usual)
    gguf = written(folder, out, "gguf")
    # Or llama.cpp refuses it.
    assert ggmlkit.load(gguf).metadata["tokenizer.ggml.suppress_tokens"].dtype == np.int32
    for path in (
        folder,
        gguf,
        written(gguf, out.with_name("back"), "hf"),
        written(gguf, out.with_name("pt"), "torch"),
    ):
        assert sampled(path) and sampled(path).isdisjoint(usual)
    assert "suppressed" in " ".join(
        ggmlkit.convert(folder, out.with_name("old"), to="ggjt3").warnings
    )
