"""The types below 4 bits, beside llama-quantize's files from the same importance matrix."""

import gguf
import numpy as np
import pytest
from support import DEMO, HELDOUT, written

import ggmlkit


def types_in(path):
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


def weighted_error(source, result, matrix):
    """Each matrix's, relative to its size, as the importance matrix counts it."""
    original, rounded, sums = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for path in (source, result, matrix)
    )
    shares = []
    for name in (name for name in original if f"{name}.in_sum2" in sums):
        weights = original[name].data.astype(np.float32)
        errors = gguf.dequantize(rounded[name].data, rounded[name].tensor_type) - weights
        importance = sums[f"{name}.in_sum2"].data
        shares.append((importance * errors**2).sum() / (importance * weights**2).sum())
    return np.mean(shares)


@pytest.mark.parametrize("outtype", ["iq1_m", "iq2_xs", "iq3_xxs", "iq3_m", "tq2_0"])
def test_the_mix_is_the_same_the_weights_are_closer_and_llama_cpp_runs_it(
    outtype, peer, their_perplexity, tmp_path
):
    source = written(DEMO, tmp_path / "f16.gguf", outtype="f16")
    matrix = tmp_path / "imatrix.gguf"
    theirs = tmp_path / "theirs.gguf"
    text = ["-f", HELDOUT, "-c", 256, "--chunks", 4]
    peer("llama-imatrix", "-m", source, *text, "-o", matrix, "--no-ppl")
    peer("llama-quantize", "--imatrix", matrix, source, theirs, outtype)
    ours = written(source, tmp_path / "ours.gguf", outtype=outtype, imatrix=matrix, check=False)
    assert types_in(ours) == types_in(theirs)
    assert weighted_error(source, ours, matrix) < weighted_error(source, theirs, matrix)

    model = ggmlkit.Model(ggmlkit.load(ours), "numpy")
    wanted = ggmlkit.perplexity(model, HELDOUT.read_text(), context=256, chunks=4).perplexity
    assert their_perplexity(ours, 256, 4) == pytest.approx(wanted, rel=0.02)
