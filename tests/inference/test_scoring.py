"""Log probabilities, hidden states and special tokens."""

import numpy as np
import pytest
from support import DEMO, FAMILIES, HF, SAMPLES, bpe_tokenizer, llama, some_tokens

import ggmlkit
from ggmlkit.graph import Graph, ops
from ggmlkit.inference.context import Context
from ggmlkit.inference.runner import Runner
from ggmlkit.nn import Weights
from ggmlkit.translation import family_of

each_backend = pytest.mark.parametrize("backend", ["numpy", "jit"])


def log_probabilities(model, ids):
    logits = model.logits(ids).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@each_backend
@pytest.mark.parametrize("sample", ["qwen3.5", "gemma3", "gpt2", "mixtral"])
@pytest.mark.parametrize("lengths", [[9, 0, 1, 2, 20], [2, 3, 4] * 7], ids=["in turn", "together"])
def test_a_score_is_the_sum_of_the_log_probabilities(sample, backend, lengths, monkeypatch):
    model, random = (
        ggmlkit.Model(ggmlkit.load(FAMILIES / sample), backend),
        np.random.default_rng(0),
    )
    prompt, *continuations = (
        random.integers(48, size=length).tolist() for length in [25, *lengths]
    )
    wanted = [
        log_probabilities(model, prompt + ids)[24:][range(len(ids)), ids].sum()
        for ids in continuations
    ]
    run, counts = model.runner.backend.run, []
    monkeypatch.setattr(
        model.runner.backend, "run", lambda batch: counts.append(len(batch)) or run(batch)
    )
    np.testing.assert_allclose(model.score(prompt, continuations), wanted, atol=1e-3)
    assert sum(counts) == len(prompt) + sum(max(0, length - 1) for length in lengths)


@each_backend
@pytest.mark.parametrize("length", [29, 32, 33])
def test_a_score_across_the_length_at_which_the_rope_changes(backend, length):
    model = ggmlkit.Model(ggmlkit.load(FAMILIES / "phi3"), backend)
    prompt, *continuations = (some_tokens(count, 48) for count in [length, 1, 3, 4, 2, 9, 0, 3])
    wanted = [
        log_probabilities(model, prompt + ids[:-1])[length - 1 :][range(len(ids)), ids].sum()
        for ids in continuations
    ]
    np.testing.assert_allclose(model.score(prompt, continuations), wanted, atol=1e-3)


@pytest.mark.parametrize("kind", ["sentencepiece", "bpe"])
def test_a_text_is_scored_as_it_stands_after_the_prompt(kind, tmp_path):
    model = ggmlkit.Model(
        llama(tokenizer=bpe_tokenizer(tmp_path)) if kind == "bpe" else llama(), "numpy"
    )
    for prompt, text in [
        ("ROMEO:", " What is this?"),
        ("ROMEO:", "\nNo"),
        ("It is", ", sir"),
        ("", "Good day"),
    ]:
        before, whole = (model.tokenizer.encode(each, bos=True) for each in (prompt, prompt + text))
        if before:
            assert model.score(prompt, [text]) == model.score(before, [whole[len(before) :]])
    with pytest.raises(ggmlkit.UsageError, match="list"):
        model.score("a", "b")
    with pytest.raises(ggmlkit.Error, match="too long"):
        model.score("a", [[1] * 300])


def test_logprobs_come_before_any_sampler(cli):
    model = ggmlkit.Model(ggmlkit.load(DEMO), "numpy")
    flags = [
        "--backend",
        "numpy",
        "--max-tokens",
        5,
        "-t",
        1.5,
        "-k",
        20,
        "--repeat-penalty",
        2,
        "-s",
        1,
    ]
    result = cli("eval", DEMO, "-i", "ROMEO:", *flags, "--logprobs", 3, "--json").json
    logs = log_probabilities(model, result["prompt_tokens"] + result["tokens"])[
        len(result["prompt_tokens"]) - 1 :
    ]
    assert [entry["id"] for entry in result["logprobs"]] == result["tokens"]
    for entry, row in zip(result["logprobs"], logs):
        assert entry["logprob"] == pytest.approx(row[entry["id"]], abs=1e-4)
        assert [top["id"] for top in entry["top"]] == np.argsort(-row)[:3].tolist()
    assert result["logprobs"][0]["top"][0]["token"] == "\n"
    assert (
        f"{result['logprobs'][0]['logprob']:.3f}"
        in cli("eval", DEMO, "-i", "ROMEO:", *flags, "--logprobs", 3).out
    )
    generation = model.generate("a", max_tokens=1, logprobs=0)
    assert generation.text and generation.logprobs[0]["top"] == []


@each_backend
# Inkling's head reads earlier layers too.
@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if sample != "inkling2"])
def test_the_last_hidden_state_leads_to_the_logits(sample, backend):
    model, tokens = (
        ggmlkit.Model(ggmlkit.load(FAMILIES / sample), backend, batch=18),
        some_tokens(20, 48),
    )
    states, checkpoint = model.hidden_states(tokens), model.checkpoint
    config, w = family_of(checkpoint).of(checkpoint), Weights(checkpoint.tensors)
    width = config.embedding_length * checkpoint.config.get("stream_count", 1)
    assert states.shape == (config.layer_count, 20, width)
    ending = config.head()(ops.Embed(ggmlkit.Tensor.of(states[-1])), w)
    runner = Runner(checkpoint, Graph({"logits": ending}), "numpy", 1, 20)
    logits = Context(runner).feed_all(list(range(20)))
    np.testing.assert_allclose(logits, model.logits(tokens), atol=1e-4)


def test_special_tokens_are_tokens_only_on_request(cli):
    def ids(text, *flags):
        return cli("eval", HF, "-i", text, "--max-tokens", 0, "--json", *flags).json[
            "prompt_tokens"
        ]

    assert 2 not in ids("a</s>b")
    assert ids("a</s>b", "--special").count(2) == 1
    assert ids("<s>a", "--special").count(1) == 1
    assert ids("a b", "--special") == ids("a b")
