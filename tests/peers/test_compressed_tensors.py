"""transformers loads our compressed-tensors folders whole, and computes what we do."""

import make_vision
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.quantization import disable_quantization
from support import (
    FAMILIES,
    PICTURES,
    SAMPLES,
    SIGHTED,
    VISION,
    formats_of,
    like,
    some_tokens,
    written,
)

import ggmlkit

TO = "compressed-tensors"
TOKENS = some_tokens(24, 32)
# Most of their weights are in no `Linear` module, or in rows that are not whole groups.
REFUSED = ["gpt2", "gpt-oss", "gemma4-moe", "granite-hybrid", "granite-moe", "inkling2", "mpt"]
REFUSED += ["qwen3-vl-moe", "qwen4-exp"]


def loaded(folder, loader=transformers.AutoModelForCausalLM):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = loader.from_pretrained(folder, **options)
    assert not any(report.values()), report
    model.requires_grad_(False)(torch.tensor([[0]]))  # the first pass unpacks the weights
    return model.apply(disable_quantization)


def distance(folder, **options):
    theirs = loaded(folder, **options)(torch.tensor([TOKENS])).logits[0].numpy()
    ours = ggmlkit.Model(ggmlkit.load(folder), "numpy").logits(TOKENS)
    return np.median(np.abs(theirs - ours).mean(axis=1)) / ours.std()


@pytest.mark.parametrize(
    "sample", [each for each in SAMPLES if TO in formats_of(each, libraries=True)]
)
def test_every_family(sample, out):
    if sample in REFUSED:
        with pytest.raises(ggmlkit.UnsupportedError, match=r"most of the model|n-gram"):
            written(FAMILIES / sample, out, TO, outtype="int4")
        return
    folder = written(FAMILIES / sample, out, TO, outtype="int4", check=False)
    is_whole = "vision_config" in (folder / "config.json").read_text() or sample == "muse-glimmer"
    loader = transformers.AutoModelForImageTextToText if is_whole else None
    options = {"loader": loader} if loader else {}
    assert distance(folder, **options) < 0.01
    mixing = {"outtype": "int4", "tensor_types": {"blk.1.*": "int8"}, "check": False}
    mixed = written(FAMILIES / sample, out.with_name("mixed"), TO, **mixing)
    assert distance(mixed, **options) < 0.01


@pytest.mark.parametrize(
    "options", [{"size": "9bpw"}, {"outtype": "int4", "tensor_types": {"attn_q": "fp8"}}], ids=str
)
@pytest.mark.parametrize("sample", ["qwen3", "qwen3-moe"])
def test_mixed_types(sample, options, out):
    source = like(sample, embedding_length=128, feed_forward_length=128)
    folder = written(source, out, TO, calibrate="auto", calibration_effort="low", **options)
    assert "group_1" in (folder / "config.json").read_text()
    assert distance(folder) < 0.01


@pytest.mark.parametrize("outtype", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("calibrate", [None, "auto"])
@pytest.mark.parametrize("sample", ["qwen3", "qwen3-moe"])
def test_every_type(sample, outtype, calibrate, out):
    source = like(sample, embedding_length=128, feed_forward_length=128)
    options = {"calibrate": calibrate, "calibration_effort": calibrate and "low", "parts": 2}
    assert distance(written(source, out, TO, outtype=outtype, **options)) < 0.01


@pytest.mark.parametrize("sample", sorted({*SIGHTED} - {"qwen4"}))
def test_a_tower_stays_in_floats(sample, out):
    folder = written(VISION / sample, out, TO, outtype="int8", check=False, lossy=True)
    inputs = make_vision.processed(folder, PICTURES)
    theirs = make_vision.logits(loaded(folder, transformers.AutoModelForImageTextToText), inputs)
    ids = inputs["input_ids"][0].tolist()
    ours = ggmlkit.Model(ggmlkit.load(folder), "numpy").logits(ids, images=PICTURES)
    assert np.abs(ours[-len(theirs) :] - theirs).mean() < 0.02 * theirs.std()
