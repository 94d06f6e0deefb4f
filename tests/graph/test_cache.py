"""Layers with a window keep a ring of positions, and a sequence stays right however it is fed and
rewound.
"""

import numpy as np
import pytest
from support import like, llama, some_tokens

import ggmlkit
from ggmlkit.graph import cache

each_backend = pytest.mark.parametrize("backend", ["numpy", "jit"])
WINDOWED = {"context_length": 2000, "sliding_window": 70}


@each_backend
def test_a_layer_with_a_window_keeps_no_more_than_its_ring(backend):
    state = ggmlkit.Model(
        llama(**WINDOWED, sliding_layers=(True, False)), backend, batch=32
    ).start()
    state.feed(some_tokens(2000))
    sliding, _, full, _ = (array.nbytes for array in state.context.cache.arrays)
    assert sliding * 2048 == full * 256


@each_backend
@pytest.mark.parametrize("batch", [1, 50, 186])
def test_the_ring_gives_the_logits_of_a_whole_cache(backend, batch, monkeypatch):
    tokens = some_tokens(700)
    ringed = ggmlkit.Model(llama(**WINDOWED), backend, batch=batch).logits(tokens)
    monkeypatch.setattr(cache, "GRANULE", 1024)
    np.testing.assert_allclose(
        ringed, ggmlkit.Model(llama(**WINDOWED), "numpy").logits(tokens), atol=2e-4
    )


@each_backend
def test_rewinding_by_any_amount_is_right(backend):
    model, tokens = ggmlkit.Model(llama(**WINDOWED), backend, batch=32), some_tokens(900)
    whole, state = model.logits(tokens), model.start()
    for length in (898, 714, 713, 712, 400, 3):
        state.feed(tokens[len(state.tokens) :])
        state.rewind(length)
        np.testing.assert_allclose(
            state.feed(tokens[length : length + 1]), whole[length], atol=2e-4
        )


@each_backend
def test_longrope_follows_the_length_of_the_sequence(backend):
    model, tokens = ggmlkit.Model(like("phi3"), backend), some_tokens(40, 48)
    state = model.start()
    for length in (*range(30, 36), 20):
        state.rewind(length - 1)
        logits = state.feed(tokens[len(state.tokens) : length])
        np.testing.assert_allclose(logits, model.logits(tokens[:length])[-1], atol=1e-4)
    assert np.abs(model.logits(tokens)[:32] - model.logits(tokens[:32])).max() > 0.01
