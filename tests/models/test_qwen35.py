"""The recurrent state, and the prediction layers."""

import numpy as np
import pytest
from support import (
    FAMILIES,
    as_stored,
    bpe_tokenizer,
    family_logit_error,
    like,
    some_tokens,
    with_tensors,
    written,
)

import ggmlkit

each_backend = pytest.mark.parametrize("backend", ["numpy", "jit"])


def counting(model):
    """The number of tokens that the backend has run, as a list that grows."""
    run, counts = model.runner.backend.run, []
    model.runner.backend.run = lambda batch: counts.append(len(batch)) or run(batch)
    return counts


@each_backend
@pytest.mark.parametrize("sample", ["qwen3.5", "gemma4"])
def test_any_run_of_feeds_and_rewinds_gives_the_logits_of_a_fresh_start(sample, backend):
    model, random = (
        ggmlkit.Model(ggmlkit.load(FAMILIES / sample), backend, batch=6),
        np.random.default_rng(0),
    )
    state = model.start()
    for _ in range(40):
        if random.random() < 0.5 or len(state.tokens) > 100:
            state.rewind(max(0, len(state.tokens) - random.choice([1, 2, 5, 20, 200])))
        logits = state.feed(random.integers(48, size=random.choice([1, 1, 3, 9])))
        np.testing.assert_allclose(logits, model.logits(state.tokens)[-1], atol=1e-4)


def test_continuations_of_one_prompt_do_not_run_it_again():
    model = ggmlkit.Model(ggmlkit.load(FAMILIES / "qwen3.5"), "numpy")
    state, counts = model.start(), counting(model)
    state.feed(some_tokens(50, 48))
    for token in (3, 4, 5):
        state.feed([token, token])
        state.rewind(50)
    assert sum(counts) == 56


def test_a_batch_that_is_interrupted_does_not_count():
    model = ggmlkit.Model(ggmlkit.load(FAMILIES / "qwen3.5"), "numpy")
    state, run = model.start(), model.runner.backend.run
    state.feed([3, 4, 5])

    def interrupted(batch):
        run(batch)
        raise KeyboardInterrupt

    model.runner.backend.run = interrupted
    with pytest.raises(KeyboardInterrupt):
        state.feed([6])
    model.runner.backend.run = run
    np.testing.assert_allclose(state.feed([7]), model.logits([3, 4, 5, 7])[-1], atol=1e-5)


def test_a_chat_replies_as_a_fresh_run_would_and_does_not_start_over(tmp_path):
    model = ggmlkit.Model(like("qwen3.5", bpe_tokenizer(tmp_path), context_length=512), "numpy")
    chat, counts = ggmlkit.Chat(model, temperature=0), counting(model)
    for turn in range(5):
        counts.clear()
        reply = chat.say(f"Turn {turn}", max_tokens=5)
        list(reply)
        work, fresh = sum(counts), model.generate(reply.prompt_tokens, max_tokens=5, temperature=0)
        list(fresh)
        assert reply.tokens == fresh.tokens
    assert work < len(reply.prompt_tokens) * 0.6


@pytest.mark.parametrize(("sample", "fused"), [("qwen3.5", False), ("qwen3.5-moe", True)])
def test_the_other_arrangement_of_the_inputs_computes_the_same(sample, fused, out):
    path = written(ggmlkit.load(FAMILIES / sample, config={"fused_inputs": fused}), out, "gguf")
    assert ("blk.0.attn_qkv_gate.weight" in ggmlkit.load(path).tensors) == fused
    for model in (path, written(path, out.with_name("back"), "hf")):
        assert family_logit_error(model, sample, "jit") < 1e-4


def _add_prediction_layer(tensors):
    tensors |= {
        name.replace("model.layers.1", "mtp.layers.0"): t
        for name, t in tensors.items()
        if ".layers.1." in name
    }
    tensors["mtp.fc.weight"] = ggmlkit.Tensor.of(np.ones((32, 64)))
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = ggmlkit.Tensor.of(np.full(32, 0.5))


def test_prediction_layers_become_blocks_after_the_last_and_come_back(out):
    folder = with_tensors("qwen3.5-moe", out.with_name("source"), _add_prediction_layer)
    assert any("multi-token" in note for note in ggmlkit.convert(folder, out, to="gguf").notes)
    stored = as_stored(out)
    assert (
        stored.metadata["qwen35moe.block_count"],
        stored.metadata["qwen35moe.nextn_predict_layers"],
    ) == (3, 1)
    assert set(stored.tensors["blk.2.nextn.shared_head_norm.weight"].numpy()) == {1.5}
    assert "blk.2.ffn_up_exps.weight" in stored.tensors
    assert family_logit_error(out, "qwen3.5-moe") < 1e-4
    back = as_stored(written(out, out.with_name("back"), "hf"))
    assert back.tensors.keys() == as_stored(folder).tensors.keys()
