"""The files of ggml's example programs, and the tokenizers that are recovered from them."""

import struct

import numpy as np
import pytest
import tokenizers
from support import (
    AWKWARD_TEXT,
    HELDOUT,
    as_stored,
    bpe_tokenizer,
    gpt2_tokenizer,
    like,
    logits_of,
    written,
)

import ggmlkit
from ggmlkit.checkpoint import TokenType
from ggmlkit.formats.vocabularies import byte_list

EXAMPLES = ["gpt2", "gptj", "gptneox", "mpt"]
TEXT = HELDOUT.read_text()[:3000]


@pytest.mark.parametrize("sample", EXAMPLES)
def test_the_recovered_tokenizer_gives_the_originals_ids(sample, tmp_path, out):
    path = gpt2_tokenizer(tmp_path)
    result = ggmlkit.convert(like(sample, path), out, to="ggml")
    assert not [warning for warning in result.warnings if "merges" in warning]
    assert as_stored(out).vocabulary.kind == "other"
    model = ggmlkit.Model(ggmlkit.load(out), "numpy")
    for text in (TEXT, AWKWARD_TEXT):
        assert (
            model.tokenizer.encode(text)
            == tokenizers.Tokenizer.from_file(str(path)).encode(text).ids
        )
    assert model.checkpoint.vocabulary.eos == 0
    assert "merges were rebuilt" in " ".join(ggmlkit.inspect(out)["notes"])


def test_a_real_tokenizer_wins(tmp_path, out):
    written(like("gpt2", gpt2_tokenizer(tmp_path)), out, "ggml")
    assert "rebuilt" not in " ".join(
        ggmlkit.inspect(ggmlkit.load(out, tokenizer=tmp_path))["notes"]
    )


def test_a_tokenizer_that_splits_otherwise_is_refused(tmp_path, out):
    with pytest.raises(ggmlkit.UnsupportedError, match="split text as GPT-2's"):
        ggmlkit.convert(like("gpt2", bpe_tokenizer(tmp_path)), out, to="ggml")


def test_tokens_that_were_decoded_one_by_one_are_mended(tmp_path):
    """As ggml's GPT-NeoX converter stored them, with that vocabulary's added runs of spaces and
    empty padding.
    """
    original = tokenizers.Tokenizer.from_file(str(gpt2_tokenizer(tmp_path)))
    original.add_tokens(["    ", "   ", "  "])
    stored = [original.decode([index], skip_special_tokens=False).encode() for index in range(520)]
    vocabulary = byte_list.restore(stored, "", as_latin1=False)
    text = TEXT + AWKWARD_TEXT + "a     b"
    assert ggmlkit.Tokenizer(vocabulary).encode(text) == original.encode(text).ids
    assert vocabulary.types[-1] == TokenType.UNUSED
    assert "garbled" in vocabulary.notes[1]


@pytest.mark.parametrize("sample", EXAMPLES)
@pytest.mark.parametrize(("version", "block_bytes"), [(0, 20), (1, 20), (2, 18)])
def test_each_quantisation_version_is_written_run_and_upgraded(
    sample, version, block_bytes, tmp_path, out
):
    source = like(
        sample,
        gpt2_tokenizer(tmp_path),
        **(
            {
                "head_count": 2,
                "kv_head_count": 2,
                "embedding_length": 32,
                "feed_forward_length": 128,
            }
            if sample == "mpt"
            else {}
        ),
    )
    written(source, out, "ggml", outtype="q4_0", quantisation_version=version)
    old = ggmlkit.load(out, canonical=True)
    fields = len(as_stored(out).config)
    assert struct.unpack_from("<i", out.read_bytes(), 4 + 4 * fields) == (1000 * version + 2,)
    embedding = old.tensors["token_embd.weight"]
    assert embedding.nbytes == embedding.size // 32 * block_bytes
    assert np.abs(logits_of(old) - logits_of(source)).mean() < 0.25
    assert np.abs(logits_of(old, "jit") - logits_of(old)).mean() < 0.03
    upgraded = ggmlkit.convert(out, out.with_name("new"), to="ggml" if sample == "gptj" else "gguf")
    assert {tensor.method for tensor in upgraded.tensors} <= {"copy", "repack"}
    assert np.abs(logits_of(upgraded.files[0]) - logits_of(old)).max() < 0.02


def test_neoxs_early_header_assumes_a_parallel_residual(tmp_path, out):
    data = written(like("gptneox", gpt2_tokenizer(tmp_path)), out, "ggml").read_bytes()
    before = logits_of(out)
    out.with_name("early").write_bytes(data[:28] + data[32:])
    np.testing.assert_array_equal(logits_of(out.with_name("early")), before)
    assert "assumed parallel_residual = True" in " ".join(
        ggmlkit.inspect(out.with_name("early"))["notes"]
    )


def test_a_file_cut_before_its_output_matrix_is_not_taken_for_a_tied_one(tmp_path, out):
    data = written(like("gptneox", gpt2_tokenizer(tmp_path)), out, "ggml").read_bytes()
    out.write_bytes(data[: data.index(b"embed_out.weight") - 20])
    with pytest.raises(ggmlkit.DamagedError, match="embed_out"):
        ggmlkit.verify(out)
