"""Several sequences in one pass over the weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from support import DEMO, FAMILIES, NANOCHAT, SAMPLES, WISP, llama, some_tokens, written

import ggmlkit
from ggmlkit.inference.context import Context

PROMPTS = [
    "ROMEO:",
    "",
    "A",
    "First Citizen:\nBefore we proceed any further, hear me speak. " * 3,
    [5, 6, 7],
]
each_backend = pytest.mark.parametrize("backend", ["numpy", "jit"])


@cache
def demo(backend="jit"):
    return ggmlkit.Model(ggmlkit.load(DEMO), backend, threads=2)


def last_logits(model, sequences, steps, *, together):
    states = [Context(model.runner) for _ in sequences]
    for state, ids in zip(states, sequences):
        state.feed(ids[:-steps])
    for step in range(-steps, 0):
        tokens = {state: ids[step] for state, ids in zip(states, sequences)}
        logits = (
            Context.feed_together(tokens)
            if together
            else {state: state.feed([token]) for state, token in tokens.items()}
        )
    return np.array([logits[state] for state in states])


def sequences_of(model, lengths):
    random = np.random.default_rng(0)
    return [
        random.integers(model.checkpoint.config["vocab_size"], size=length).tolist()
        for length in lengths
    ]


@each_backend
@pytest.mark.parametrize(
    "path", [NANOCHAT, *(FAMILIES / sample for sample in SAMPLES)], ids=lambda path: path.name
)
def test_every_family_keeps_sequences_of_any_length_apart(path, backend):
    model = ggmlkit.Model(ggmlkit.load(path), backend)
    sequences = sequences_of(model, [7, 40, 24, 9, 33, 18])
    together, alone = (
        last_logits(model, sequences, 6, together=choice) for choice in (True, False)
    )
    assert np.abs(together - alone).max() <= (0 if backend == "jit" else 1e-4)


@pytest.mark.parametrize("outtype", ["q4_0", "q8_0", "q4_k_m", "iq4_xs", "f16"])
def test_the_logits_are_the_same_to_the_bit_whatever_the_company_and_the_threads(outtype, out):
    source = llama(embedding_length=256, feed_forward_length=512, context_length=2048)
    checkpoint = ggmlkit.load(written(source, out, "gguf", outtype=outtype))
    one, three = (ggmlkit.Model(checkpoint, "jit", threads=threads) for threads in (1, 3))
    sequences = sequences_of(one, [1100, 258, 5, 600, 31, 12, 77])
    together, alone = (
        last_logits(three, sequences, 4, together=True),
        last_logits(one, sequences, 4, together=False),
    )
    assert (together == alone).all()


def test_more_sequences_than_are_exact_still_keep_apart():
    model = ggmlkit.Model(llama(sliding_window=9), "jit")
    sequences = sequences_of(model, range(4, 44))
    wanted = [ggmlkit.Model(model.checkpoint, "numpy").logits(ids)[-1] for ids in sequences]
    np.testing.assert_allclose(last_logits(model, sequences, 3, together=True), wanted, atol=1e-4)


def outcome(generation):
    return generation.text, generation.tokens, generation.stopped_by, generation.logprobs


@each_backend
@pytest.mark.parametrize(
    "options", [{}, {"stop": [",", "the "]}, {"repeat_penalty": 1.3, "logprobs": 2}], ids=str
)
def test_each_prompt_gets_what_generate_gives_it(backend, options):
    model, prompts = demo(backend), PROMPTS * (8 if backend == "jit" else 1)
    seeds = range(1, len(prompts) + 1)
    many = model.generate_many(prompts, seed=seeds, max_tokens=12, **options)
    alone = [
        model.generate(prompt, seed=seed, max_tokens=12, **options)
        for prompt, seed in zip(prompts, seeds)
    ]
    assert list(map(outcome, many)) == list(map(outcome, alone))
    assert ["".join(generation) for generation in many] == [generation.text for generation in alone]


def test_they_share_their_passes_and_one_that_stops_makes_room(monkeypatch):
    model, sizes = demo(), []
    run = model.runner.backend.run
    monkeypatch.setattr(
        model.runner.backend, "run", lambda batch: sizes.append(len(batch.spans)) or run(batch)
    )
    many = model.generate_many([[5]] * 40, seed=range(1, 41), max_tokens=50, stop=" ")
    assert max(sizes) == model.runner.backend.most_sequences
    assert sum(sizes) < 2 * sum(len(generation.tokens) for generation in many) < 40 * 50 / 2


def test_limits_and_wrong_arguments():
    model = ggmlkit.Model(ggmlkit.load(WISP, config={"context_length": 8}))
    many = model.generate_many([[1] * 8, [1]], max_tokens=3, temperature=0)
    assert [(len(each.tokens), each.stopped_by) for each in many] == [(1, "context"), (3, "length")]
    assert model.generate_many([]) == []
    assert model.generate_many(["a"], max_tokens=0)[0].stopped_by == "length"
    for wrong in ({"prompts": "text"}, {"prompts": [1, 2]}, {"prompts": ["a"], "seed": [1, 2]}):
        with pytest.raises(ggmlkit.UsageError):
            model.generate_many(**wrong)


def test_threads_that_share_a_model_get_their_own_results():
    def work(seed):
        texts = [each.text for each in demo().generate_many(PROMPTS, seed=seed, max_tokens=6)]
        return texts, demo().logits(some_tokens(20 + seed)).tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 9))) == list(map(work, range(1, 9)))


def test_a_generation_that_fails_does_not_claim_to_have_ended(monkeypatch):
    generation = demo().generate("ROMEO:", max_tokens=9, temperature=0)
    next(generation)
    monkeypatch.setattr(
        demo().runner.backend, "run", lambda batch: {"logits": np.full((1, 1024), np.nan)}
    )
    with pytest.raises(ggmlkit.Error, match="NaN"):
        next(generation)
    assert (list(generation), generation.stopped_by) == ([], "interrupted")
