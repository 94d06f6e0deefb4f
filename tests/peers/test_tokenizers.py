"""Tokenizers and folders that only llama.cpp or transformers can judge."""

import base64
import json
import random

import make_families
import numpy as np
import pytest
import tokenizers
import transformers
from support import (
    AWKWARD_TEXT,
    HF,
    PIECES,
    copied,
    edit_json,
    llama,
    ranks,
    with_vocabulary,
    written,
)

import ggmlkit
from ggmlkit.checkpoint import TokenType
from ggmlkit.formats.gguf.split_keys import PRE
from ggmlkit.text import splits

BITS = [
    "a", "king", "'s", " ", "  ", "\n", "\r\n", "\t", "1", "234", "5678901", "日本", "かな", "한글",
    "é", ".", "!?", "，", "/", "`", "$+", "(", "🙂",
]  # fmt: skip
# One name for each rule that conda-forge's build has in today's form.
RULES = (
    "llama-bpe dbrx smollm gpt-2 qwen2 qwen35 gpt-4o tekken bailingmoe bloom chameleon "
    "deepseek-coder deepseek-llm deepseek-v3 exaone-moe falcon jais-2 kimi-k2 seed-coder superbpe "
    "viking youtu "
)


def in_llama_cpp(peer, model, text, folder):
    (folder / "text").write_bytes(text.encode())
    return json.loads(
        peer(
            "llama-tokenize",
            "-m",
            model,
            "-f",
            folder / "text",
            "--ids",
            "--no-bos",
            "--no-escape",
            "--log-disable",
        )[0]
    )


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    """A tokenizer that was trained on whole texts, so that any wrong cut changes its ids."""
    chance, bytewise = random.Random(0), tokenizers.pre_tokenizers.ByteLevel
    texts = ["".join(chance.choices(BITS, k=8)) for _ in range(3000)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1200, initial_alphabet=bytewise.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(path := tmp_path_factory.mktemp("unsplit") / "tokenizer.json"))
    return path, "".join(texts[:200]) + "a"


@pytest.mark.parametrize("name", RULES.split())
def test_a_split_rule_is_llama_cpps(name, unsplit, peer, out):
    path, text = written(unsplit[0], out, "gguf", meta={PRE: name}), unsplit[1]
    assert ggmlkit.Tokenizer(ggmlkit.load(path).vocabulary).encode(text) == in_llama_cpp(
        peer, path, text, out.parent
    )


@pytest.mark.parametrize("as_phi3", [False, True])
def test_added_tokens_and_their_spaces_are_llama_cpps(as_phi3, peer, out):
    own, added = (
        ggmlkit.load(PIECES).vocabulary.resized(516),
        ["<|endoftext|>", "<a>", "a><b>", "good night"],
    )
    types = (*own.types[:512], TokenType.CONTROL, *[TokenType.USER_DEFINED] * 3)
    model = with_vocabulary(
        llama(vocab_size=516), tokens=(*own.tokens[:512], *added), types=types, scores=own.scores
    )
    path = written(
        with_vocabulary(model, rstrip=(2, 513, 514, 515) if as_phi3 else ()), out, "gguf"
    )
    text = (
        "".join(random.Random(0).choices([*added[1:], "<b>", "the", " ", "  ", "\n"], k=600)) + "a"
    )
    assert ggmlkit.Tokenizer(ggmlkit.load(path).vocabulary).encode(text) == in_llama_cpp(
        peer, path, text, out.parent
    )


def test_tekken_json(tmp_path, out):
    folder = copied(HF, tmp_path)
    (folder / "tokenizer.model").unlink()
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
        for token, rank in ranks().items()
    ]
    specials = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    config = {
        "pattern": splits.TEKKEN,
        "default_vocab_size": 512,
        "default_num_special_tokens": 20,
        "version": "v7",
    }
    edit_json(folder / "tekken.json", vocab=vocab[:492], special_tokens=specials, config=config)
    text = AWKWARD_TEXT.replace("<s>", "")
    wanted = transformers.AutoTokenizer.from_pretrained(folder).encode(
        text, add_special_tokens=False
    )
    for path in (folder, written(folder, out, "gguf")):
        assert ggmlkit.Tokenizer(ggmlkit.load(path).vocabulary).encode(text) == wanted


STEP = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 2.0,
    "high_freq_factor": 2.0,
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("nanochat", {}),
        (
            "nanochat",
            {"tie_word_embeddings": True, "rope_theta": 500.0, "final_logit_softcapping": 2.0},
        ),
        ("llama", {"rope_parameters": STEP | {"original_max_position_embeddings": 64}}),
    ],
)
def test_folders_as_transformers_saves_them(kind, options, tmp_path, out):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model(
        kind, **sizes, num_key_value_heads=2, initializer_range=0.2, **options
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    wanted = make_families.logits(make_families.pretrained(tmp_path / "model"), list(range(60)))
    for path in (tmp_path / "model", written(tmp_path / "model", out, "gguf")):
        np.testing.assert_allclose(
            ggmlkit.Model(ggmlkit.load(path), "numpy").logits(range(60)), wanted, atol=1e-3
        )
