"""Every family in the newest llama.cpp, which knows some that conda-forge's build does not.

`make newest` compiles it.
"""

import ctypes
import re
from dataclasses import replace

import gguf
import llama_cpp
import numpy as np
import pytest
from support import (
    FAMILIES,
    SAMPLES,
    bpe_tokenizer,
    every_expert,
    formats_of,
    in_nvfp4,
    like,
    written,
)

import ggmlkit
from ggmlkit.checkpoint.names import role
from ggmlkit.models import families
from ggmlkit.quant import GGML_IDS, LOW_BITS, ggml_type

BEYOND = ("ministral", "qwen2-window", "qwen4", "llama4-chunked")
each_sample = pytest.mark.parametrize(
    "sample", [each for each in SAMPLES if "gguf" in formats_of(each) and each not in BEYOND]
)
NO_PRODUCT = re.compile(r"conv(1d)?\.|_norm|_clip|_query|rel_bias")
SAVED = np.load(FAMILIES / "logits.npz")
TOKENS = SAVED["tokens"].tolist()


def loaded(path, context=128, **options):
    threads = {"n_threads": 1, "n_threads_batch": 1}
    return llama_cpp.Llama(str(path), n_ctx=context, logits_all=True, **threads, **options)


def their_logits(path, **options):
    model = loaded(path, type_k=0, type_v=0, verbose=False, **options)
    model.eval(TOKENS)
    return model.scores[: len(TOKENS)].copy()


def gguf_adapter(path, architecture, pairs):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 2)
    for name, values in pairs.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def source(sample, tmp_path):
    """llama.cpp runs most families without a tokenizer."""
    model = ggmlkit.load(FAMILIES / sample)
    if sample != "inkling2":
        return model
    short = ggmlkit.load(bpe_tokenizer(tmp_path)).vocabulary.resized(48)
    return model.replace(
        vocabulary=replace(short, tokens=(*short.tokens[:-1], "!!"), merges=("! !",))
    )


def wide(sample, folder, factor):
    config = ggmlkit.load(FAMILIES / sample).config
    widths = {
        "embedding_length",
        "feed_forward_length",
        "head_size",
        "ngram_row_length",
        "query_scalar",
    }
    sizes = {key: factor * config[key] for key in widths & config.keys()}
    if sample.startswith("gemma4"):
        del sizes["query_scalar"]
    return like(sample, bpe_tokenizer(folder), **sizes)


@each_sample
def test_it_computes_transformers_logits(sample, source, out):
    path = written(source, out, "gguf", outtype="f32")
    wanted = SAVED[sample]
    # Its GELU is a float16 table.
    np.testing.assert_allclose(their_logits(path)[-len(wanted) :], wanted, atol=0.01)


@each_sample
def test_the_memory_estimate_is_what_it_allocates(source, out, capfd):
    path = written(source, out, "gguf")
    loaded(path, 200_192, verbose=True, flash_attn=True, swa_full=False)
    sizes = re.findall(r"(?:KV|RS) buffer size = +(\S+) MiB", capfd.readouterr().err)
    memory = ggmlkit.inspect(path, memory=True, context=200_192)["memory"]
    assert memory["kv_cache"] / 2**20 == pytest.approx(sum(map(float, sizes)), abs=0.02)


@each_sample
@pytest.mark.parametrize("outtype", ["q3_k_m", "q4_k_m"])
def test_the_types_are_those_of_its_quantiser(sample, outtype, tmp_path, out):
    source = written(wide(sample, tmp_path, 8), out.with_name("f16.gguf"), outtype="f16")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{outtype.upper()}")
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(out), options) == 0
    ours = written(source, out.with_name("ours.gguf"), outtype=outtype)
    types = [
        {
            name: each.type
            for name, each in ggmlkit.load(path).tensors.items()
            if each.storage.quantised
        }
        for path in (ours, out)
    ]
    assert types[0] == types[1]


@each_sample
def test_it_applies_every_adapter_that_we_would_export(sample, source, out):
    source = source.replace(config=every_expert(sample))
    base = ggmlkit.load(written(source, out, "gguf", outtype="f32"))
    unadapted = families()[base.architecture].gguf.unadapted
    rng = np.random.default_rng(0)
    pairs = {}
    for name, tensor in base.tensors.items():
        is_matrix = name.startswith("blk.") and name.endswith(".weight") and len(tensor.shape) > 1
        if is_matrix and role(name) not in unadapted and not NO_PRODUCT.search(name):
            *stack, rows, width = tensor.shape
            pairs[f"{name}.lora_a"] = 0.1 * rng.normal(size=(*stack, 2, width))
            pairs[f"{name}.lora_b"] = 0.1 * rng.normal(size=(*stack, rows, 2))
    adapter = gguf_adapter(
        out.with_name("adapter.gguf"), base.metadata["general.architecture"], pairs
    )
    ours = ggmlkit.Model(ggmlkit.load(out, lora=adapter), "numpy").logits(TOKENS)
    np.testing.assert_allclose(their_logits(out, lora_path=str(adapter)), ours, atol=0.01)


@pytest.mark.parametrize("name", ["nvfp4", *LOW_BITS])
def test_the_decoders_are_its_own(name):
    kind = ggml_type(GGML_IDS[name])
    blocks = np.random.default_rng(0).integers(256, size=(64, kind.size), dtype=np.uint8)
    blocks[blocks == 255] = 0  # a NaN with a sign is no scale
    theirs = np.empty((64, kind.block), np.float32)
    decode = getattr(llama_cpp.llama_cpp._lib, f"dequantize_row_{name}")
    decode(
        *(ctypes.c_void_p(each.ctypes.data) for each in (blocks, theirs)),
        ctypes.c_int64(theirs.size),
    )
    np.testing.assert_array_equal(kind.decode(blocks), theirs)


@pytest.mark.parametrize(
    "sample", ["qwen3", "qwen3-moe", "gemma4-moe", "deepseek-v3", "nemotron-h-moe"]
)
def test_it_applies_the_scales_that_we_keep(sample, tmp_path, out):
    config = ggmlkit.load(FAMILIES / sample).config
    sizes = {
        key: 64 for key in config if re.search("(embedding|forward)_length|_rank|latent_s", key)
    }
    folder, twin = in_nvfp4(sample, tmp_path / "small", **sizes, **every_expert(sample))
    wanted = ggmlkit.Model(ggmlkit.load(twin), "numpy").logits(TOKENS)
    assert np.abs(their_logits(written(folder, out, "gguf")) - wanted).mean() < 0.05
