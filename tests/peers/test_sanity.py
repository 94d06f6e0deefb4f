"""The try on plain text, on a real model."""

from dataclasses import replace

import numpy as np
import pytest
from support import SMOLLM, lora_pairs, peft_folder

import ggmlkit
from ggmlkit.inference.sanity import _texts, measure
from ggmlkit.text.excerpt import encode_excerpts


@pytest.fixture(scope="module")
def smol():
    return ggmlkit.load(SMOLLM)


def changed(model, endings, change):
    chosen = [name for name in model.tensors if name.endswith(endings)]
    return model.replace(tensors={name: change(model.tensors[name].numpy()) for name in chosen})


def one_step_off(values):
    """As four bits in groups of 64 are, if their zero points are of the other version."""
    groups = values.reshape(-1, 64)
    return (groups + np.ptp(groups, axis=1, keepdims=True) / 15).reshape(values.shape)


def test_misreadings_are_caught(smol):
    other = ggmlkit.load("hf:openai-community/gpt2").vocabulary
    other = replace(other.resized(len(smol.vocabulary)), originals={}, merges=other.merges[:48000])
    for model in (
        changed(smol, "norm.weight", lambda values: values + 1),
        changed(smol, ("_down.weight", "_up.weight", "_gate.weight"), one_step_off),
        smol.replace(vocabulary=other),
    ):
        assert not measure(model, 1).predicts_text


def test_a_wild_adapter_is_refused_and_the_smallest_type_is_not(smol, tmp_path, out):
    shapes = {f"model.layers.{layer}.self_attn.o_proj": (576, 576) for layer in range(30)}
    wild = peft_folder(tmp_path / "wild", lora_pairs(shapes), lora_alpha=800)
    with pytest.raises(ggmlkit.UnsupportedError, match="Before the adapter"):
        ggmlkit.convert(smol, out, to="gguf", lora=wild)
    sanity = ggmlkit.convert(smol, out, to="gguf", outtype="q2_k").sanity
    assert sanity.loss < sanity.chance / 2


@pytest.mark.parametrize("name", [SMOLLM, "hf:openai-community/gpt2", "hf:EleutherAI/pythia-70m"])
def test_the_excerpts_tokenizer_gives_a_real_ones_ids(name):
    vocabulary = ggmlkit.load(name).vocabulary
    tokenizer = ggmlkit.Tokenizer(vocabulary)
    for text in _texts():
        assert encode_excerpts(vocabulary, [text]) == [tokenizer.encode(text, bos=True)]
