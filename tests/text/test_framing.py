"""Pairs are framed and cut as by the tokenizers library."""

from itertools import product

import pytest
import tokenizers
from support import EMBEDDERS, HELDOUT, written

import ggmlkit
from ggmlkit.text import frames
from ggmlkit.text.framing import Framing

SAMPLES = ["bert", "bert-dense", "roberta", "xlm-roberta-reranker", "modernbert"]
AWKWARD = [
    "Naïve CAFÉ cafe\u0301",
    " a\tb\n\nc  ",
    "ﬁ ½ 日本語 한글 🙂",
    "a" * 150,
    "\0\x7f\u200b",
    "",
]


def theirs(sample):
    return tokenizers.Tokenizer.from_file(str(EMBEDDERS / sample / "tokenizer.json"))


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize(("limit", "side"), [(12, "right"), (13, "right"), (13, "left")])
def test_pairs_of_all_lengths(sample, limit, side):
    vocabulary = ggmlkit.load(EMBEDDERS / sample).vocabulary
    frame = frames.pair(vocabulary)
    ours = Framing(ggmlkit.Tokenizer(vocabulary), frame, "", limit, keeps_end=side == "left")
    peer = theirs(sample)
    peer.enable_truncation(limit, direction=side)
    texts = [" ".join("abcdefghijkl"[:count]) for count in range(1, 12)]
    for query, text in product(texts, texts):
        wanted = peer.encode(query, text)
        (found,) = ours.pairs(query, [text])
        assert (found.ids, found.types) == (wanted.ids, wanted.type_ids)


@pytest.mark.parametrize("sample", SAMPLES)
def test_ids_survive_a_gguf_and_the_way_back(sample, out):
    path = written(EMBEDDERS / sample, out.with_suffix(".gguf"), lossy=True, check=False)
    back = tokenizers.Tokenizer.from_file(str(written(path, out, "hf") / "tokenizer.json"))
    ours = ggmlkit.Tokenizer(ggmlkit.load(path).vocabulary)
    peer = theirs(sample)
    for text in [*AWKWARD, HELDOUT.read_text("utf-8")[:80]]:
        peer.no_truncation()
        assert ours.encode(text, special=True) == peer.encode(text, add_special_tokens=False).ids
        assert back.encode(text, text).ids == peer.encode(text, text).ids
