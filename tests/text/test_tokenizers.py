import json
import pickle
import shutil

import pytest
import sentencepiece
import tiktoken
import tokenizers
from support import (
    AWKWARD_TEXT,
    CHATML,
    FIXTURES,
    HELDOUT,
    HF,
    NANOCHAT,
    PIECES,
    TARGETS,
    WISP,
    bpe_tokenizer,
    contents,
    copied,
    edit_json,
    expected,
    like,
    llama,
    rank_list,
    ranks,
    spaces_tokenizer,
    with_vocabulary,
    written,
)  # fmt: skip

import ggmlkit
from ggmlkit.checkpoint import TokenType
from ggmlkit.text import splits

CASES = expected("sentencepiece")
TEXTS = [AWKWARD_TEXT, HELDOUT.read_text()[:3000], *(case["text"] for case in CASES)]


def tokenizer_of(path, **options):
    return ggmlkit.Tokenizer(ggmlkit.load(path, **options).require_vocabulary())


@pytest.mark.parametrize("to", [*TARGETS, "tokenizer.model", "tokenizer.bin"])
def test_sentencepiece_ids_are_the_originals_whichever_file_holds_the_vocabulary(to, out):
    tokenizer = tokenizer_of(written(llama(), out, to))
    assert [tokenizer.encode(case["text"]) for case in CASES] == [case["ids"] for case in CASES]
    assert [tokenizer.decode(case["ids"]) for case in CASES] == [case["decoded"] for case in CASES]


def test_a_tokenizer_converts_alone_and_back(out):
    binary = written(PIECES, out.with_name("tok.bin"))
    assert binary.read_bytes() == WISP.with_name("tok512.bin").read_bytes()
    theirs = sentencepiece.SentencePieceProcessor(str(written(binary, out.with_name("tok.model"))))
    assert [theirs.encode(case["text"]) for case in CASES] == [case["ids"] for case in CASES]


def test_a_sentencepiece_model_may_come_as_only_a_tokenizer_json(out):
    path = written(PIECES, out.with_name("tokenizer.json"))
    theirs, ours = tokenizers.Tokenizer.from_file(str(path)), tokenizer_of(path)
    theirs.encode_special_tokens = True
    for case in CASES:
        assert (
            ours.encode(case["text"])
            == theirs.encode(case["text"], add_special_tokens=False).ids
            == case["ids"]
        )
    assert ggmlkit.load(path).vocabulary.kind == "sentencepiece"


@pytest.mark.parametrize("pattern", [None, splits.LLAMA3], ids=["smollm", "llama3"])
@pytest.mark.parametrize("to", ["gguf", "hf", "torch"])
@pytest.mark.parametrize("merges", ["pairs", "strings"])
def test_bpe_ids_are_the_tokenizers_librarys(pattern, to, merges, out, tmp_path):
    path = bpe_tokenizer(tmp_path / "source", pattern)
    theirs, model = (
        tokenizers.Tokenizer.from_file(str(path)),
        json.loads(path.read_text("utf-8"))["model"],
    )
    if merges == "strings":
        edit_json(path, model=model | {"merges": [" ".join(pair) for pair in model["merges"]]})
    through_gguf = written(llama(tokenizer=path), out.with_suffix(".gguf"))
    ours = tokenizer_of(written(through_gguf, out, to))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text).ids
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("to", ["gguf", "hf", "torch"])
def test_llama_3s_rank_list_gives_tiktokens_ids(to, out, tmp_path):
    theirs = tiktoken.Encoding(
        "", pat_str=splits.LLAMA3, mergeable_ranks=ranks(), special_tokens={}
    )
    ours = tokenizer_of(written(llama(tokenizer=rank_list(tmp_path / "source")), out, to))
    for text in [*TEXTS, "<|eot_id|>"]:
        assert ours.encode(text, bos=True) == [512, *theirs.encode(text)]


@pytest.mark.parametrize("generation", ["2025-10", "2026-07"])
def test_nanochats_ids_are_upstreams_and_tiktoken_loads_the_pickle_that_we_write(generation, out):
    folder = FIXTURES / "nanochat" / generation
    theirs = pickle.loads((written(folder, out, "torch") / "tokenizer.pkl").read_bytes())
    for case in expected("nanochat")[generation]["strings"]:
        assert (
            tokenizer_of(folder).encode(case["text"])
            == theirs.encode_ordinary(case["text"])
            == case["ids"]
        )


@pytest.mark.parametrize("path", [PIECES, NANOCHAT / "tokenizer.pkl"])
def test_a_stream_holds_only_whole_characters(path):
    tokenizer = tokenizer_of(path)
    ids = tokenizer.encode("한글\n🦉")
    assert len(ids) > 8
    assert list(tokenizer.stream(ids)) == ["한", "글", "\n", "🦉"]


@pytest.mark.parametrize("to", ["gguf", "hf", "torch"])
@pytest.mark.parametrize("kind", ["sentencepiece", "bpe"])
def test_stops_token_types_and_the_template_survive(to, kind, out, tmp_path):
    source = llama(
        tokenizer=PIECES if kind == "sentencepiece" else bpe_tokenizer(tmp_path / "source")
    )
    types = (
        *source.vocabulary.types[:-3],
        TokenType.USER_DEFINED,
        TokenType.CONTROL,
        TokenType.CONTROL,
    )
    source = with_vocabulary(source, types=types, stops=(510, 511, 300), chat_template=CHATML)
    after = ggmlkit.load(written(source, out, to)).vocabulary
    for field in ("tokens", "types", "stop_ids", "chat_template", "add_bos"):
        assert getattr(after, field) == getattr(source.vocabulary, field)


@pytest.mark.parametrize("to", ["ggjt3", "llama2c-v0"])
def test_a_target_that_cannot_hold_them_says_so(to, out):
    source = with_vocabulary(llama(), stops=(300,), chat_template=CHATML)
    warnings = " ".join(ggmlkit.convert(source, out, to=to).warnings)
    assert "will not stop at 300" in warnings
    assert "chat template" in warnings


@pytest.mark.parametrize("rows", [256, 1024])
def test_a_tokenizer_of_the_wrong_size_gives_both_counts(rows, out):
    written(llama(tokenizer=None, vocab_size=rows), out, "gguf")
    with pytest.raises(ggmlkit.Error, match=rf"has 512 tokens, but .* has {rows:,}"):
        ggmlkit.load(out, tokenizer=PIECES)


@pytest.mark.parametrize(
    ("rows", "last", "note"),
    [(514, "<b>", None), (520, "[PAD519]", "fill the gap"), (513, "<a>", "<b> had to go")],
)
def test_added_tokens_are_gathered_then_padded_or_dropped(rows, last, note, out):
    shutil.copy(PIECES, written(llama(tokenizer=None, vocab_size=rows), out, "hf"))
    edit_json(out / "added_tokens.json", **{"<a>": 512})
    edit_json(
        out / "tokenizer_config.json",
        added_tokens_decoder={"513": {"content": "<b>", "special": True}},
    )
    checkpoint = ggmlkit.load(out)
    assert (len(checkpoint.vocabulary), checkpoint.vocabulary.tokens[-1]) == (rows, last)
    assert note in checkpoint.notes[0] if note else not checkpoint.notes
    assert 512 in ggmlkit.Tokenizer(checkpoint.vocabulary).encode("x<a>")


def test_a_tokenizer_is_found_beside_the_model_before_one_folder_up(out):
    written(llama(tokenizer=None), out, "gguf")
    assert ggmlkit.load(out).vocabulary is None
    for path in (
        out.parents[1] / "tokenizer.model",
        out.with_name("other.model"),
        out.with_name("tokenizer.model"),
    ):
        shutil.copy(PIECES, path)
        assert ggmlkit.load(out).vocabulary.origin == str(path)


def test_candidates_that_disagree_are_listed(out):
    written(llama(tokenizer=None), out, "gguf")
    shutil.copy(PIECES, out.with_name("a.model"))
    out.with_name("b.model").write_bytes(PIECES.read_bytes().replace(b"ing", b"inq"))
    with pytest.raises(ggmlkit.Error, match=r"disagree: .*a\.model, .*b\.model"):
        ggmlkit.load(out).require_vocabulary()


def test_a_damaged_tokenizer_stops_a_conversion(tmp_path, out):
    folder = copied(HF, tmp_path)
    (folder / "tokenizer.model").write_bytes(PIECES.read_bytes()[:3000])
    with pytest.raises(ggmlkit.Error, match=r"tokenizer\.model is damaged"):
        ggmlkit.convert(folder, out, to="gguf")


METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
UNUSUAL_RULES = {
    "metaspace": {"normalizer": None, "pre_tokenizer": METASPACE},
    "nfkc": {"normalizer": {"type": "NFKC"}, "pre_tokenizer": METASPACE},
    "no prefix": {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "never"}},
}


@pytest.mark.parametrize("rules", UNUSUAL_RULES)
def test_a_sentencepiece_tokenizer_json_keeps_its_own_rules(rules, out):
    path = written(PIECES, out.with_name("tokenizer.json"))
    edit_json(path, **UNUSUAL_RULES[rules])
    theirs = tokenizers.Tokenizer.from_file(str(path))
    for source in (path, written(llama(tokenizer=path), out, "hf")):
        parts = [" the ｋｉｎｇ", 2, "the king"]
        assert (
            tokenizer_of(source).encode_parts(parts)
            == theirs.encode(" the ｋｉｎｇ</s>the king").ids[1:]
        )


@pytest.mark.parametrize("rules", ["metaspace", "no prefix"])
@pytest.mark.parametrize("to", ["gguf", "torch"])
def test_a_tokenizer_json_beside_the_model_file_decides_on_spaces(rules, to, out):
    edit_json(written(llama(), out, "hf") / "tokenizer.json", **UNUSUAL_RULES[rules])
    edit_json(out / "tokenizer_config.json", legacy=None)
    back = written(written(out, out.with_name("between"), to), out.with_name("back"), "hf")
    wanted, got = (
        tokenizers.Tokenizer.from_file(str(f / "tokenizer.json")).encode("a</s>b").ids
        for f in (out, back)
    )
    assert [1, *tokenizer_of(out).encode_parts(["a", 2, "b"])] == wanted == got


@pytest.mark.parametrize("to", ["gguf", "hf", "torch"])
def test_settings_from_side_files_are_applied_and_survive(to, out, tmp_path):
    edit_json(
        copied(HF, tmp_path) / "tokenizer_config.json", add_prefix_space=False, eos_token="<0x0A>"
    )
    source, result = (
        ggmlkit.load(path).vocabulary
        for path in (tmp_path / "hf", written(tmp_path / "hf", out, to))
    )
    assert (source.add_space, source.eos) == (result.add_space, result.eos) == (False, 13)
    assert result.stop_ids == source.stop_ids


def test_flags_of_added_tokens_are_copied_or_refused(out, tmp_path):
    path = bpe_tokenizer(tmp_path / "source")
    theirs = tokenizers.Tokenizer.from_file(str(path))
    theirs.add_tokens([tokenizers.AddedToken("[M]", single_word=True)])
    theirs.save(str(path))
    assert tokenizer_of(path).encode("a [M] b") == theirs.encode("a [M] b").ids
    written(llama(tokenizer=path), out, "hf")
    assert contents(path.parent).items() <= contents(out).items()
    with pytest.raises(ggmlkit.UnsupportedError, match="single_word"):
        ggmlkit.convert(out, out.with_suffix(".gguf"))


def test_runs_of_spaces_that_are_user_defined_pieces_keep_their_ids(tmp_path, out):
    path, text = spaces_tokenizer(tmp_path / "source"), "def f():\n    a  b       c " + AWKWARD_TEXT
    wanted = sentencepiece.SentencePieceProcessor(str(path)).encode(text)
    gguf = written(llama(tokenizer=path), out.with_suffix(".gguf"))
    folder = written(gguf, out, "hf")
    assert "  " in ggmlkit.load(gguf).vocabulary.tokens  # as llama.cpp spells it
    for source in (path, gguf, folder, folder / "tokenizer.json"):
        assert ggmlkit.Tokenizer(ggmlkit.load(source).vocabulary).encode(text) == wanted


def test_gemma_4s_pieces_go_by_their_merges_in_gguf_too(tmp_path):
    folder = tmp_path / "tokenizer"
    ggmlkit.convert(spaces_tokenizer(tmp_path / "pieces"), folder / "tokenizer.json")
    document = json.loads((folder / "tokenizer.json").read_bytes())
    del document["model"]["merges"][5::7]  # so that no scores stand for them
    (folder / "tokenizer.json").write_text(json.dumps(document))
    source = written(like("gemma4", folder / "tokenizer.json"), tmp_path / "source", "hf")
    stored = ggmlkit.load(written(source, tmp_path / "m.gguf"))
    assert stored.metadata["tokenizer.ggml.model"] == "gemma4"
    text = HELDOUT.read_text()[:3000]
    wanted = (
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        .encode(text, add_special_tokens=False)
        .ids
    )
    for model in (stored, ggmlkit.load(written(stored, tmp_path / "back", "hf"))):
        assert ggmlkit.Model(model, "numpy").tokenizer.encode(text) == wanted
