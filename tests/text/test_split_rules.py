"""The split rules of llama.cpp's that are more than patterns on bytes."""

import random

import numpy as np
import pytest
import tokenizers
from support import HELDOUT, by_another, llama, with_vocabulary, written
from tokenizers import normalizers, pre_tokenizers

import ggmlkit
from ggmlkit.checkpoint import TokenType
from ggmlkit.formats.gguf.container import typed
from ggmlkit.formats.gguf.faults import tokenizer_faults

MERGES = ["▁ a", "a b", "▁a b", "b ▁a", "\n \n", "1 2", "a .", "▁ ▁", "[ a", "i \u0307"]
SINGLES = [*"▁ab\n12.[<Ai ", "\u0307"]
TOKENS = ["<unk>", "<s>", "<mask>", *SINGLES, *(merge.replace(" ", "") for merge in MERGES)]
WHITESPACE, FIRST = {"model": "whitespace"}, {"metaspace.prepend_scheme": "first"}
# The tokens that the llama.cpp of llama-cpp-python 0.3.38 gives.
CASES = [
    ("sarvam-moe", {}, "ab ab\n\nb a", "ab|▁ab|\n\n|b▁a"),
    ("domyn-small", {}, "ab<s>ab", "ab|<s>|ab"),
    ("domyn-small", FIRST, "ab<s>ab", "▁ab|<s>|ab"),
    ("domyn-small", FIRST, " ab", "▁ab"),
    ("domyn-small", FIRST, "<s>ab", "<s>|ab"),
    ("mmbert", {}, "b a  ab", "▁|b|▁a|▁|▁ab"),
    ("mmbert", {}, "\n\nab\n ab<s>a", "\n\n|▁ab|\n|▁ab|<s>|▁a"),
    ("mmbert", {}, " a  <mask>", "▁a|<mask>"),
    ("soprano", {}, "Ab \n\t12a.İ?!", "ab| |1|2|a|.|i|\u0307|<unk>|<unk>"),
    ("whitespace", WHITESPACE, " Ab\n\n12 a. a\u3000b", "A|b|12|a.|a|b"),
    ("whitespace", WHITESPACE | {"normalizer.lowercase": True}, "Ab a", "ab|a"),
    ("nemotron-3.5-embed", {}, "[\u200ca", "[a"),
]


def gguf_with(rule, keys, out):
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [TokenType.NORMAL] * (
        len(TOKENS) - 3
    )
    keys = {
        "model": "gpt2",
        "pre": rule,
        "tokens": TOKENS,
        "merges": MERGES,
        "scores": None,
        **keys,
    }
    keys |= {
        "token_type": np.array(types, np.int32),
        "add_bos_token": False,
        "eos_token_id": 1,
        "unknown_token_id": 0,
    }
    plain = written(llama(vocab_size=len(TOKENS), tokenizer=None), out, "gguf")
    return by_another(
        plain, **{f"tokenizer.ggml.{key}": typed(value) for key, value in keys.items()}
    )


def tokens_of(path, text):
    return "|".join(
        TOKENS[n]
        for n in ggmlkit.Tokenizer(ggmlkit.load(path).vocabulary).encode(text, special=True)
    )


@pytest.mark.parametrize(("rule", "keys", "text", "wanted"), CASES)
def test_a_rule_gives_llama_cpps_tokens_and_survives_conversion(rule, keys, text, wanted, out):
    source = gguf_with(rule, keys, out)
    assert tokens_of(source, text) == wanted

    loaded = ggmlkit.load(source, canonical=True)
    rewritten = written(
        with_vocabulary(loaded, chat_template="{{ messages }}"), out.with_name("again"), "gguf"
    )
    assert ggmlkit.load(rewritten).metadata["tokenizer.ggml.pre"] == rule
    assert tokens_of(rewritten, text) == wanted

    theirs = tokenizers.Tokenizer.from_file(
        str(written(source, out.with_name("hf"), "hf") / "tokenizer.json")
    )
    assert "|".join(TOKENS[n] for n in theirs.encode(text).ids) == wanted


@pytest.mark.parametrize("rule", ["mmbert", "soprano", "whitespace", "nemotron-3.5-embed"])
@pytest.mark.parametrize("to", ["tokenizer.model", "tokenizer.bin", "ggjt3"])
def test_a_format_that_cannot_hold_the_rule_refuses_it(rule, to, out):
    with pytest.raises(ggmlkit.UnsupportedError):
        ggmlkit.convert(gguf_with(rule, {}, out), out.with_name("result"), to=to)


def test_plain_spaces_that_llama_cpp_aborts_on_are_found_and_not_written(out, cli):
    source = gguf_with("whitespace", {}, out)
    assert tokens_of(source, "ab\n\na b") == "ab|\n\n|a| |b"
    with pytest.raises(ggmlkit.UnsupportedError, match="aborts on two in a row"):
        written(written(source, out.with_name("hf"), "hf"), out.with_name("again"), "gguf")
    (fault,) = tokenizer_faults(ggmlkit.load(source))
    cli("convert", source, mended := out.with_name("mended.gguf"), *fault.flags)
    assert tokens_of(mended, "a  b") == "a|b"
    assert not list(tokenizer_faults(ggmlkit.load(mended)))


def test_a_prepend_scheme_that_llama_cpp_refuses_is_refused(out):
    with pytest.raises(ggmlkit.UnsupportedError, match="prepend_scheme of always"):
        tokens_of(gguf_with("domyn-small", {"metaspace.prepend_scheme": "always"}, out), "a")


def test_the_bos_that_llama_cpp_forces_on_gemma_4_is_remarked_on(out):
    assert "BOS" in " ".join(ggmlkit.load(gguf_with("gemma4", {}, out)).vocabulary.notes)


LOWER_AND_SPACES = normalizers.Sequence(
    [normalizers.Lowercase(), normalizers.Replace(tokenizers.Regex(r"\s+"), " ")]
)
WORDS = pre_tokenizers.Split(tokenizers.Regex(r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"), "isolated")
BITS = ["the", "KING", "It's", " ", "  ", "\n", "\t", "12", ".", "?!", "é", "日本", "_"]


def trained(normaliser, pre_tokenizer, path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normaliser, pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=512, special_tokens=["[UNK]"], show_progress=False
    )
    tokenizer.train_from_iterator([HELDOUT.read_text()], trainer)
    tokenizer.save(str(path))
    return tokenizer


@pytest.mark.parametrize(
    ("normaliser", "pre_tokenizer", "rule"),
    [
        (None, pre_tokenizers.Whitespace(), "whitespace"),
        (normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit(), "whitespace"),
        (
            LOWER_AND_SPACES,
            pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), WORDS]),
            "soprano",
        ),
    ],
)
def test_bpe_on_plain_text_is_named_and_keeps_its_ids(
    normaliser, pre_tokenizer, rule, tmp_path, out
):
    theirs = trained(normaliser, pre_tokenizer, path := tmp_path / "tokenizer.json")
    gguf = written(llama(tokenizer=path), out, "gguf")
    assert ggmlkit.load(gguf).metadata["tokenizer.ggml.pre"] == rule
    back = written(gguf, out.with_name("back"), "hf")
    again = written(back, out.with_name("again"), "gguf")
    text = "".join(random.Random(0).choices(BITS, k=500))
    for each in (path, gguf, back, again):
        assert (
            ggmlkit.Tokenizer(ggmlkit.load(each).vocabulary).encode(text) == theirs.encode(text).ids
        )


@pytest.mark.parametrize(
    ("normaliser", "pre_tokenizer"),
    [
        (normalizers.NFKC(), pre_tokenizers.Whitespace()),
        (normalizers.Lowercase(), pre_tokenizers.Digits()),
        (None, pre_tokenizers.BertPreTokenizer()),
    ],
)
def test_bpe_on_plain_text_that_no_name_stands_for_is_refused(
    normaliser, pre_tokenizer, tmp_path, out
):
    trained(normaliser, pre_tokenizer, path := tmp_path / "tokenizer.json")
    with pytest.raises(ggmlkit.UnsupportedError, match="cannot store"):
        written(llama(tokenizer=path), out, "gguf")


def test_whitespace_is_refused_where_a_merge_joins_a_word_and_a_sign(tmp_path, out):
    tokenizer = trained(None, pre_tokenizers.WhitespaceSplit(), path := tmp_path / "tokenizer.json")
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path))
    with pytest.raises(ggmlkit.UnsupportedError, match="cannot store"):
        written(llama(tokenizer=path), out, "gguf")
