import multiprocessing
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    DEMO,
    HF,
    META,
    WISP,
    llama,
    logit_error,
    logits_of,
    some_tokens,
    with_vocabulary,
    written,
    zeros,
)

import ggmlkit
from ggmlkit import host
from ggmlkit.quant import LAYOUTS

each_backend = pytest.mark.parametrize("backend", ["numpy", "jit"])


@each_backend
@pytest.mark.parametrize("batch", [1, 3, 7, 256])
@pytest.mark.parametrize(
    ("path", "name"), [(META, "meta"), (HF, "hf"), (WISP, "llama2c/wisp-v0.bin")]
)
def test_logits_are_the_original_codes_in_batches_of_any_size(path, name, backend, batch):
    assert logit_error(path, name, backend, batch=batch) < 1e-3


@each_backend
def test_states_are_independent_and_can_be_rewound(backend):
    model, tokens = ggmlkit.Model(llama(), backend), some_tokens()
    whole, first, second = model.logits(tokens), model.start(), model.start()
    first.feed(tokens[:20])
    second.feed(tokens[::-1])
    np.testing.assert_allclose(first.feed(tokens[20:]), whole[-1], atol=1e-4)
    first.rewind(5)
    np.testing.assert_allclose(first.feed(tokens[5:6]), whole[5], atol=1e-4)
    assert first.tokens == tuple(tokens[:6])


@each_backend
def test_the_cache_grows_with_use(backend):
    model = ggmlkit.Model(llama(context_length=131072), backend)
    state, tokens = model.start(), some_tokens(700)
    for start in range(0, 700, 100):
        logits = state.feed(tokens[start : start + 100])
    assert 700 <= state.context.cache.capacity <= 1280
    np.testing.assert_allclose(logits, model.logits(tokens)[-1], atol=1e-4)


def test_the_numpy_backend_never_expands_a_matrix():
    big = dict.fromkeys(
        ("token_embd.weight", "output.weight"), zeros((400_000, 64), LAYOUTS["ggjt3"]["q4_0"])
    )
    model = ggmlkit.Model(llama().replace(tensors=big, config={"vocab_size": 400_000}), "numpy")
    tracemalloc.start()
    model.logits([1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400_000 * 64 * 4 / 10


def test_a_long_prompt_is_refused_and_a_full_context_stops_the_text(cli, out):
    written(llama(context_length=16), out, "gguf")
    assert (
        "too long for the model's context of 16"
        in cli("eval", out, "-i", "a b " * 20, status=1).err
    )
    ran = cli("eval", out, "-i", "a", "-t", 0, "--json", "--backend", "numpy")
    assert (ran.json["stopped_by"], len(ran.json["prompt_tokens"] + ran.json["tokens"])) == (
        "context",
        17,
    )
    assert "context of 16 tokens is full" in ran.err


@each_backend
@pytest.mark.parametrize("token", [-1, 512])
def test_a_token_outside_the_vocabulary_never_reaches_a_kernel(backend, token):
    with pytest.raises(ggmlkit.Error, match=f"no token {token}"):
        ggmlkit.Model(llama(), backend).logits([1, token])


@each_backend
@pytest.mark.parametrize(
    "name", ["blk.0.attn_k.weight", "blk.1.ffn_down.weight", "blk.0.attn_norm.weight"]
)
def test_nan_in_the_weights_is_an_error_not_text(backend, name, out):
    source = ggmlkit.load(written(llama(), out, "gguf", outtype="q8_0"))
    values = source.tensors[name].numpy()
    values.flat[5] = np.nan
    with pytest.raises(ggmlkit.Error, match="NaN"):
        logits_of(source.replace(tensors={name: values}), backend)


def test_a_misshapen_tensor_never_reaches_a_kernel():
    with pytest.raises(ggmlkit.UnsupportedError, match=r"has shape \[64, 32\], not \[64, 64\]"):
        ggmlkit.Model(llama().replace(tensors={"blk.0.attn_q.weight": np.ones((64, 32))}), "jit")


def test_any_number_of_threads_gives_the_same_bits():
    for batch in (1, 256):
        one, *more = (
            logits_of(llama(), "jit", threads=threads, batch=batch) for threads in (1, 2, 5)
        )
        assert all(np.array_equal(one, other) for other in more)


def test_models_run_at_once_from_several_threads():
    models = [ggmlkit.Model(llama(layer_count=layers), "jit", batch=1) for layers in (1, 2)] * 2
    alone = [model.logits(some_tokens(100)) for model in models]
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(lambda model: model.logits(some_tokens(100)), models)
    assert all(map(np.array_equal, alone, together))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_model_survives_a_fork():
    model = ggmlkit.Model(llama(), "jit", threads=2)
    before = model.logits([1, 2])
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model.logits([1, 2]), before)
    )
    # As if another thread were in the middle of a run.
    with model.runner.backend._buffers_in_use[os.getpid()]:
        child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("quota", "threads"), [("max 100000", 8), ("150000 100000", 2), ("1600000 100000", 8)]
)
def test_the_default_thread_count_respects_affinity_and_quota(
    quota, threads, tmp_path, monkeypatch
):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert host.thread_count() == threads


def test_without_a_compiler_auto_is_numpy_and_jit_is_refused(monkeypatch):
    monkeypatch.setenv("GGMLKIT_DISABLE_JIT", "1")
    assert ggmlkit.Model(llama()).backend == "numpy"
    with pytest.raises(ggmlkit.UnsupportedError, match="needs llvmlite"):
        ggmlkit.Model(llama(), "jit")


@each_backend
@pytest.mark.parametrize("failing", range(4))
def test_a_state_is_sound_after_its_cache_fails_to_grow(backend, failing):
    model, tokens = ggmlkit.Model(llama(context_length=1000), backend), some_tokens(600)
    state, calls = model.start(), iter(range(99))
    state.feed(tokens[:100])
    allocate = state.context.cache._allocate
    state.context.cache._allocate = lambda shape: allocate(
        (1 << 50,) if next(calls) == failing else shape
    )
    with pytest.raises(MemoryError):
        state.feed(tokens[100:])
    np.testing.assert_allclose(
        state.feed(tokens[100:101]), model.logits(tokens[:101])[-1], atol=1e-4
    )


@pytest.mark.parametrize("length", [1, 128, 129, 250, 256, 300])
def test_the_default_length_never_collapses(length):
    model = ggmlkit.Model(with_vocabulary(llama(context_length=1024), bos=None, eos=None), "numpy")
    generation = model.generate([5] * length, temperature=0)
    assert generation.text
    assert len(generation.tokens) >= 128


def test_text_is_the_whole_however_much_was_iterated_over():
    model = ggmlkit.Model(ggmlkit.load(DEMO), "numpy")
    first, second = (model.generate("ROMEO:", max_tokens=8, temperature=0) for _ in range(2))
    piece = next(first)
    assert first.text == second.text == piece + "".join(first)
