import json

import gguf
import numpy as np
import pytest
from support import (
    AWKWARD_TEXT,
    DEMO,
    HELDOUT,
    HF,
    LLAMA3_SCALING,
    META,
    SMOLLM,
    WISP,
    divergence,
    llama,
    rank_list,
    spaces_tokenizer,
    written,
)

import ggmlkit

MIXES = [
    "q2_k",
    "q3_k_s",
    "q3_k_m",
    "q3_k_l",
    "q4_k_s",
    "q4_k_m",
    "q5_k_s",
    "q5_k_m",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
]


def our_perplexity(model, context, chunks, backend="numpy", **config):
    model = ggmlkit.Model(ggmlkit.load(model, config=config), backend)
    return ggmlkit.perplexity(model, HELDOUT.read_text(), context=context, chunks=chunks).perplexity


def decoded(path):
    return {
        tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        for tensor in gguf.GGUFReader(path).tensors
    }


def layout(path):
    return {
        tensor.name: (tensor.tensor_type, tensor.n_bytes)
        for tensor in gguf.GGUFReader(path).tensors
    }


@pytest.mark.parametrize(
    ("source", "to", "options"),
    [
        (META, "ggml", {"outtype": "q4_0", "parts": 2}),
        (META, "ggjt1", {"outtype": "q4_2"}),
        (META, "ggjt3", {"outtype": "q4_k_m"}),
        (HF, "llama2c-v2", {}),
        (WISP, "torch", {}),
    ],
)
def test_it_finds_our_perplexity_in_a_rescued_model(source, to, options, their_perplexity, out):
    rescued = written(written(source, out, to, **options), out.with_suffix(".gguf"), parts=2)
    assert their_perplexity(rescued, 256, 4) == pytest.approx(our_perplexity(out, 256, 4), rel=0.01)


@pytest.mark.parametrize(
    "config",
    [
        LLAMA3_SCALING | {"rope_original_context_length": 32},
        {"rope_scaling": "linear", "rope_factor": 3},
    ],
)
def test_it_scales_rope_as_we_do(config, their_perplexity, out):
    scaled = our_perplexity(
        written(ggmlkit.load(HF, config=config), out, "gguf", outtype="f32"), 256, 2
    )
    assert scaled != pytest.approx(our_perplexity(HF, 256, 2), rel=0.02)
    assert their_perplexity(out, 256, 2) == pytest.approx(scaled, rel=0.002)


@pytest.mark.parametrize("kind", ["sentencepiece", "spaces", "ranks", "smollm"])
def test_it_tokenises_as_we_do(kind, peer, smollm, out, tmp_path):
    make = {"ranks": rank_list, "spaces": spaces_tokenizer}.get(kind)
    source = llama(tokenizer=make(tmp_path)) if make else llama()
    path = smollm("q4_0") if kind == "smollm" else written(source, out, "gguf")
    (text := out.with_suffix(".txt")).write_text(
        AWKWARD_TEXT + " " * 6 + HELDOUT.read_text()[:2000] + ".", "utf-8"
    )
    theirs = peer(
        "llama-tokenize", "-m", path, "-f", text, "--ids", "--no-parse-special", "--log-disable"
    )[0]
    assert ggmlkit.Tokenizer(ggmlkit.load(path).vocabulary).encode(
        text.read_text("utf-8"), bos=True
    ) == json.loads(theirs)


def assert_as_good(source, ours, theirs):
    assert layout(ours) == layout(theirs)
    exact, *rounded = map(decoded, (source, ours, theirs))
    for name, values in exact.items():
        our_error, their_error = (
            np.linalg.norm((each[name] - values).astype(np.float64)) for each in rounded
        )
        assert our_error <= 1.01 * their_error, name


@pytest.mark.parametrize("outtype", MIXES)
@pytest.mark.parametrize("weights", ["trained", "deep"])
def test_mixes_are_llama_quantizes_and_no_tensor_is_worse(outtype, weights, peer, out):
    deep = {
        "embedding_length": 256,
        "feed_forward_length": 256,
        "layer_count": 17,
        "kv_head_count": 1,
        "tied": True,
    }
    source = written(
        META if weights == "trained" else llama(**deep), out.with_name("f16.gguf"), outtype="f16"
    )
    peer("llama-quantize", source, theirs := out.with_name("theirs.gguf"), outtype)
    assert_as_good(source, written(source, out, "gguf", outtype=outtype), theirs)
    np.testing.assert_array_equal(
        ggmlkit.load(theirs).tensors["blk.1.ffn_up.weight"].numpy(),
        decoded(theirs)["blk.1.ffn_up.weight"],
    )


@pytest.mark.parametrize("outtype", ["q2_k", "q4_k_m"])
def test_smollm_is_quantised_as_well_at_the_same_size(outtype, peer, smollm, their_perplexity, out):
    peer("llama-quantize", smollm("bf16"), out, outtype)
    assert_as_good(smollm("bf16"), smollm(outtype), out)
    assert their_perplexity(smollm(outtype), 256, 4) <= 1.02 * their_perplexity(out, 256, 4)


def test_smollms_perplexity_is_llama_cpps_on_both_backends(smollm):
    assert our_perplexity(SMOLLM, 512, 4, "jit") == pytest.approx(33.943, rel=0.005)
    assert our_perplexity(smollm("q4_0"), 512, 4, "jit") == pytest.approx(
        our_perplexity(smollm("q4_0"), 512, 4), rel=0.01
    )


@pytest.mark.parametrize("outtype", ["q4_0", "q8_0"])
def test_both_programs_continue_a_sentence_as_the_float32_reference_would(
    outtype, peer, smollm, cli
):
    """Rounded activations may decide a near tie either way, so each token must be the best or close
    to it.
    """
    prompt, reference = (
        "The capital of France is",
        ggmlkit.Model(ggmlkit.load(smollm(outtype)), "numpy"),
    )
    ours = cli("eval", smollm(outtype), "-i", prompt, "-t", 0, "--max-tokens", 12).out
    theirs = peer(
        "llama-completion", "-m", smollm(outtype), "-p", prompt, "-n", 12, "--temp", 0, "-no-cnv"
    )[0]
    for text in (ours, theirs):
        ids = reference.tokenizer.encode(text.strip())[:15]
        logits = reference.logits(ids)[4:-1]
        assert len(logits) == 10
        assert (logits.max(axis=1) - logits[range(10), ids[5:]]).max() < 0.5


def test_importance_matrices_are_exchanged_with_llama_imatrix(peer, tmp_path):
    source, ours, theirs = (tmp_path / name for name in ("f16.gguf", "ours.gguf", "theirs.gguf"))
    ggmlkit.convert(DEMO, source, outtype="f16")
    peer("llama-imatrix", "-m", source, "-f", HELDOUT, "-o", theirs, "--no-ppl")
    ggmlkit.convert(
        source, tmp_path / "a.gguf", outtype="q4_0", calibrate=HELDOUT, save_imatrix=ours
    )
    found, wanted = (
        {t.name: t.data.ravel() for t in gguf.GGUFReader(path).tensors} for path in (ours, theirs)
    )
    assert (
        min(
            np.corrcoef(found[name], wanted[name])[0, 1]
            for name in wanted
            if name.endswith("in_sum2")
        )
        > 0.98
    )
    peer("llama-quantize", "--imatrix", ours, source, tmp_path / "b.gguf", "iq2_xs")
    plain = written(source, tmp_path / "c.gguf", outtype="q2_k")
    weighted = written(source, tmp_path / "d.gguf", outtype="q2_k", imatrix=theirs)
    assert divergence(source, weighted) < divergence(source, plain)
