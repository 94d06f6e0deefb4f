"""Random texts and added tokens, judged by the tokenizers library: in a folder, in its GGUF, and
back again.
"""

import random
import re

import pytest
import tokenizers
from support import PIECES, bpe_tokenizer, edit_json, llama, with_vocabulary, written

import ggmlkit
from ggmlkit.checkpoint import TokenType
from ggmlkit.text.endings import ending_ids

ADDED = ["<think>", "good night", "<a>", "<a><b>", "é!"]
SPECIALS = ["<|user|>", "<|sep|>"]
WORDS = [*ADDED, *SPECIALS, "the", "king", " ", " ", "  ", "\n", "42", "日"]


def original(kind, folder):
    if kind == "bytes":
        return tokenizers.Tokenizer.from_file(str(bpe_tokenizer(folder)))
    tokenizer = tokenizers.Tokenizer.from_file(str(written(PIECES, folder / "tokenizer.json")))
    if kind != "prepend":
        tokenizer.normalizer = tokenizers.normalizers.Sequence([])
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme=kind, split=False
        )
    return tokenizer


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["bytes", "prepend", "always", "first", "never"])
def test_ids_are_those_of_the_tokenizers_library(kind, seed, tmp_path, out):
    chance, theirs = random.Random(seed), original(kind, tmp_path / "source")
    for text in ADDED + SPECIALS:
        strips = {side: seed > 0 and chance.random() < 0.4 for side in ("lstrip", "rstrip")}
        theirs.add_tokens(
            [tokenizers.AddedToken(text, normalized=False, special=text in SPECIALS, **strips)]
        )
    theirs.save(str(path := tmp_path / "source" / "tokenizer.json"))
    gguf = written(llama(tokenizer=path), out, "gguf")
    back = written(gguf, out.with_name("back"), "hf")
    ours = [ggmlkit.Tokenizer(ggmlkit.load(each).vocabulary) for each in (path, gguf, back)]
    for _ in range(150):
        text = "".join(chance.choices(WORDS, k=chance.randint(1, 6)))
        parts = [
            theirs.token_to_id(part) if part in SPECIALS else part
            for part in re.split(r"(<\|\w+\|>)", text)
        ]
        assert [each.encode_parts(parts) for each in ours] == [
            theirs.encode(text, add_special_tokens=False).ids
        ] * 3, text


def test_a_rule_that_gguf_cannot_hold_is_run_in_the_folder_and_refused(tmp_path, out):
    theirs = original("first", tmp_path / "source")
    theirs.normalizer = tokenizers.normalizers.Replace("\n", "\n ")
    theirs.save(str(tmp_path / "source" / "tokenizer.json"))
    model = llama(tokenizer=written(PIECES, tmp_path / "source" / "tokenizer.model"))
    assert (
        ggmlkit.Tokenizer(model.vocabulary).encode("Go\nthen")
        == theirs.encode("Go\nthen", add_special_tokens=False).ids
    )
    with pytest.raises(ggmlkit.UnsupportedError, match="Replace"):
        written(model, out, "gguf")


def test_add_eos_token_travels(tmp_path, out):
    edit_json(
        written(PIECES, tmp_path / "source" / "tokenizer.model").with_name("tokenizer_config.json"),
        add_eos_token=True,
    )
    back = written(
        written(llama(tokenizer=tmp_path / "source"), out, "gguf"), out.with_name("back"), "hf"
    )
    ids = tokenizers.Tokenizer.from_file(str(back / "tokenizer.json")).encode("a").ids
    assert (ids[0], ids[-1]) == (1, 2)


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<|im_end|>", "<|eom_id|>", "<|other|>"], 2),
        (["<|return|>", "<|call|>", "<|end|>"], 2),
        (["<|end|>", "<|endoftext|>", "<|file_sep|>"], 3),
    ],
)
def test_ends_are_known_by_their_spelling(tokens, ends, out):
    own = llama().vocabulary
    model = with_vocabulary(
        llama(),
        tokens=(*own.tokens[:-3], *tokens),
        types=(*own.types[:-3], *[TokenType.USER_DEFINED] * 3),
    )
    vocabulary = ggmlkit.load(written(model, out, "gguf")).vocabulary
    assert ending_ids(vocabulary) - own.stop_ids == {
        vocabulary.ids[token] for token in tokens[:ends]
    }
    assert len(ggmlkit.Tokenizer(vocabulary).encode(tokens[0])) > 2  # typed, it stays text
