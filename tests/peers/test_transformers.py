from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from support import (
    AWKWARD_TEXT,
    CHATML,
    HELDOUT,
    LLAMA3_SCALING,
    META,
    PIECES,
    SMOLLM,
    WISP,
    bpe_tokenizer,
    expected,
    llama,
    logits_of,
    rank_list,
    some_tokens,
    written,
)  # fmt: skip

import ggmlkit

NAME = SMOLLM.removeprefix("hf:")


def pretrained(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def their_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize(
    "config",
    [
        {"kv_head_count": 1},
        {"kv_head_count": 4, "tied": True},
        {"head_size": 24},
        {"sliding_window": 9},
        {"rope_scaling": "linear", "rope_factor": 4},
        LLAMA3_SCALING | {"rope_original_context_length": 64},
    ],
    ids=str,
)
def test_a_written_folder_computes_our_logits(config, out):
    source = llama(**config)
    theirs = their_logits(pretrained(written(source, out, "hf", parts=2)), some_tokens(100))
    np.testing.assert_allclose(logits_of(source, count=100), theirs, atol=1e-3)


@pytest.mark.parametrize("source", [META, WISP], ids=["meta", "llama2c"])
def test_a_rescued_model_computes_our_logits(source, out):
    old = written(source, out.with_name("old"), "ggjt3", outtype="q5_1")
    np.testing.assert_allclose(
        logits_of(old),
        their_logits(pretrained(written(old, out, "hf", outtype="f32")), some_tokens()),
        atol=1e-3,
    )


def test_pytorch_model_bin_is_read(out):
    model = pretrained(written(llama(tied=True), out, "hf"))
    (out / "model.safetensors").unlink()
    torch.save(model.state_dict(), out / "pytorch_model.bin")
    assert "output.weight" not in ggmlkit.load(out).tensors
    np.testing.assert_allclose(logits_of(out), their_logits(model, some_tokens()), atol=1e-3)


@pytest.mark.parametrize(
    "make", [lambda _: PIECES, bpe_tokenizer, rank_list], ids=["sentencepiece", "bpe", "ranks"]
)
def test_a_written_tokenizer_gives_our_ids(make, out, tmp_path):
    source = llama(tokenizer=make(tmp_path / "source"))
    folder = written(written(source, out.with_suffix(".gguf")), out, "hf")
    ours, theirs = (
        ggmlkit.Tokenizer(source.vocabulary),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for text in [AWKWARD_TEXT, *(case["text"] for case in expected("sentencepiece"))]:
        assert theirs(text, split_special_tokens=True).input_ids == ours.encode(text, bos=True)
    assert theirs.chat_template == source.vocabulary.chat_template


@pytest.mark.parametrize("backend", ["numpy", "jit"])
def test_smollms_logits_match(backend):
    model, text = (
        ggmlkit.Model(ggmlkit.load(SMOLLM), backend),
        AWKWARD_TEXT + HELDOUT.read_text()[:400],
    )
    tokens = model.tokenizer.encode(text, bos=True)
    assert tokens == transformers.AutoTokenizer.from_pretrained(NAME).encode(text)
    np.testing.assert_allclose(
        model.logits(tokens), their_logits(pretrained(NAME), tokens), atol=1e-3, rtol=0
    )


def test_smollm_holds_the_same_two_turn_chat():
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(NAME), pretrained(NAME)
    chat, messages = ggmlkit.Chat(ggmlkit.Model(ggmlkit.load(SMOLLM)), temperature=0), []
    for turn in ("What is the capital of France?", "Name a river that runs through it."):
        messages.append({"role": "user", "content": turn})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=40)[
            0, prompt.input_ids.shape[1] :
        ]
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
        )
        assert "".join(chat.say(turn, max_tokens=40)) == messages[-1]["content"]
    assert "Paris" in messages[1]["content"]


def test_smollm_comes_back_from_gguf(smollm, out):
    written(smollm("bf16"), out, "hf")
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(name) for name in (out, NAME))
    messages = [{"role": "user", "content": AWKWARD_TEXT}]
    assert ours.apply_chat_template(messages) == theirs.apply_chat_template(messages)
    np.testing.assert_array_equal(
        *(their_logits(pretrained(name), some_tokens()) for name in (out, NAME))
    )


def test_a_cached_model_opens_offline(monkeypatch):
    online = ggmlkit.load(SMOLLM)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert ggmlkit.load(SMOLLM).files == online.files
    with pytest.raises(ggmlkit.Error, match="cannot fetch"):
        ggmlkit.load(f"{SMOLLM}@absent")


def test_a_template_with_variables_and_tools_gives_transformers_ids(out, tmp_path):
    templates = {
        "default": CHATML,
        "tool_use": "{{ tools | tojson }}{% if not enable_thinking %}Be quick.{% endif %}" + CHATML,
    }
    model = llama(tokenizer=bpe_tokenizer(tmp_path / "source"))
    folder = written(
        replace(model, vocabulary=model.vocabulary.with_templates(templates)), out, "hf"
    )
    options = {"tools": [{"type": "function", "function": {"name": "é"}}], "enable_thinking": False}
    theirs, messages = (
        transformers.AutoTokenizer.from_pretrained(folder),
        [{"role": "user", "content": "Hi"}],
    )
    text = theirs.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **options
    )
    ours = ggmlkit.Model(ggmlkit.load(folder), "numpy")
    assert ggmlkit.Chat(ours, **options).prompt("Hi") == (text, theirs.encode(text))
    assert ours.tokenizer.encode(text, special=True) == theirs.encode(text)
