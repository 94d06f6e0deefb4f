"""We write nothing that its runtime would abort on or misread, and `verify` finds the same in other
people's files.
"""

import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support import (
    FAMILIES,
    PIECES,
    by_another,
    llama,
    patch_bytes,
    whisper,
    with_vocabulary,
    written,
)

import ggmlkit
from ggmlkit.checkpoint import TokenType, Vocabulary


def key_of(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


def test_repeated_tokens_and_an_odd_alignment_are_found_and_mended(out):
    tokens = key_of(written(llama(), out, "gguf"), "tokenizer.ggml.tokens")
    for keys, cause in [
        ({"tokenizer.ggml.tokens": [*tokens[:-1], "</s>"]}, "</s>"),
        ({"general.alignment": np.uint32(24)}, "alignment"),
    ]:
        with pytest.raises(ggmlkit.DamagedError, match=cause):
            ggmlkit.verify(by_another(out, **keys))
        mended = written(out.with_name("other.gguf"), out.with_name("mended.gguf"), force=True)
        assert ggmlkit.verify(mended) == []
        assert key_of(mended, "tokenizer.ggml.tokens")[:-1] == tokens[:-1]


def test_what_only_may_go_wrong_is_remarked_on(out):
    keys = {"general.file_type": np.uint32(10), "tokenizer.chat_template": "{% for a in b %}"}
    model = llama()
    lacking = with_vocabulary(
        model,
        tokens=tuple(token.replace("<0x", "<x") for token in model.vocabulary.tokens),
        originals={},
    )
    assert "byte tokens" in " ".join(ggmlkit.convert(lacking, out, to="gguf").warnings)
    remarks = " ".join(ggmlkit.verify(by_another(out, **keys)))
    assert all(
        words in remarks for words in ("file_type says q2_k", "does not compile", "byte tokens")
    )


@pytest.mark.parametrize("sample", ["llama-yarn", "qwen3"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("{}.block_count", "5"),
        ("{}.block_count", "1"),
        ("{}.feed_forward_length", "7"),
        ("general.alignment", "24"),
        ("tokenizer.chat_template", "chat.jinja"),
        ("tokenizer.chat_template", "{% if a %}"),
        ("tokenizer.ggml.add_sep_token", "maybe"),
    ],
)
def test_a_meta_value_that_breaks_the_model_is_refused(sample, key, value, out):
    source = written(FAMILIES / sample, out.with_name("source.gguf"))
    for model in (source, FAMILIES / sample):
        with pytest.raises(ggmlkit.UsageError):
            ggmlkit.convert(
                model, out, to="gguf", meta={key.format(ggmlkit.load(source).architecture): value}
            )


def test_meta_values_get_the_type_of_their_key(out):
    meta = {"tokenizer.ggml.add_sep_token": "1", "my.flag": "False", "general.basename": "7"}
    path = written(llama(), out, "gguf", meta=meta)
    assert [repr(key_of(path, key)) for key in meta] == ["True", "False", "'7'"]


def test_a_forks_type_is_listed_and_never_run_or_copied(out):
    tensor = gguf.GGUFReader(written(llama(), out, "gguf")).tensors[2]
    size, place = (
        int(tensor.n_bytes),
        tensor.field.offset + sum(part.nbytes for part in tensor.field.parts[:4]),
    )
    patch_bytes(out, place, struct.pack("<I", 208))
    assert ggmlkit.inspect(out)["tensors"][2]["bytes"] == size
    for attempt in (
        lambda: ggmlkit.Model(ggmlkit.load(out)),
        lambda: ggmlkit.convert(out, out.with_suffix(".gguf")),
    ):
        with pytest.raises(ggmlkit.UnsupportedError, match="type 208"):
            attempt()


def whisper_with(rows, no_timestamps):
    tokens = tuple(
        "<|notimestamps|>" if index == no_timestamps else f"t{index}"
        for index in range(no_timestamps + 1)
    )
    types = (TokenType.NORMAL,) * 50257 + (TokenType.CONTROL,) * (len(tokens) - 50257)
    return replace(whisper(PIECES, vocab_size=rows), vocabulary=Vocabulary("other", tokens, types))


@pytest.mark.parametrize("rows", [50364, 51866])
def test_a_whisper_whose_special_tokens_whisper_cpp_would_misplace(rows, out):
    with pytest.raises(ggmlkit.UnsupportedError, match="imply 51,865"):
        ggmlkit.convert(whisper_with(rows, 50363), out, to="ggml")


@pytest.mark.parametrize(
    ("rows", "last_language", "transcribe"), [(51865, "<|su|>", 50359), (51866, "<|yue|>", 50360)]
)
def test_a_whisper_from_ggml_can_be_told_its_language_and_task(
    rows, last_language, transcribe, out
):
    folder = written(
        written(whisper_with(rows, transcribe + 4), out, "ggml"), out.with_name("hf"), "hf"
    )
    keys = ggmlkit.load(folder).metadata["generation_config.json"]
    assert (keys["lang_to_id"]["<|fr|>"], keys["lang_to_id"][last_language]) == (
        50265,
        transcribe - 2,
    )
    assert (keys["task_to_id"]["transcribe"], keys["no_timestamps_token_id"]) == (
        transcribe,
        transcribe + 4,
    )
