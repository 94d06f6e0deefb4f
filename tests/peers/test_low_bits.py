"""The types below 4 bits, beside llama-quantize's files from the same importance matrix."""

from statistics import geometric_mean

import gguf
import pytest
from support import DEMO, HELDOUT, written

import ggmlkit


def types_in(path):
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


def divergence(result, source):
    ours, original = (ggmlkit.Model(ggmlkit.load(path), "jit") for path in (result, source))
    unseen = HELDOUT.read_text()[4000:]  # by llama-imatrix
    return ggmlkit.perplexity(ours, unseen, context=256, chunks=8, against=original).kl_mean


def test_the_mixes_are_the_same_they_lose_less_and_llama_cpp_runs_them(
    peer, their_perplexity, tmp_path
):
    source = written(DEMO, tmp_path / "f16.gguf", outtype="f16")
    matrix = tmp_path / "imatrix.gguf"
    theirs = tmp_path / "theirs.gguf"
    text = ["-f", HELDOUT, "-c", 256, "--chunks", 4]
    peer("llama-imatrix", "-m", source, *text, "-o", matrix, "--no-ppl")
    ratios = {}
    for outtype in ("iq1_m", "iq2_xs", "iq3_xxs", "iq3_m", "tq2_0"):
        peer("llama-quantize", "--imatrix", matrix, source, theirs, outtype)
        out = tmp_path / f"{outtype}.gguf"
        ours = written(source, out, outtype=outtype, imatrix=matrix, check=False)
        assert types_in(ours) == types_in(theirs)
        ratios[outtype] = divergence(ours, source) / divergence(theirs, source)

        model = ggmlkit.Model(ggmlkit.load(ours), "numpy")
        wanted = ggmlkit.perplexity(model, HELDOUT.read_text(), context=256, chunks=4).perplexity
        assert their_perplexity(ours, 256, 4) == pytest.approx(wanted, rel=0.02)

    # One type's KL moves by several percent with any change to the rounding.
    assert ratios.pop("tq2_0") < 0.5
    assert geometric_mean(ratios.values()) < 0.96, ratios
