"""Tokenizer files. Names such as tokenizer.model serve several formats, so content decides."""

from collections.abc import Callable
from typing import NamedTuple

from ...registry import File, Vocabulary
from . import ranks, sentencepiece_model, tokenizer_bin, tokenizer_json


class Kind(NamedTuple):
    format: str
    description: str
    sniff: Callable[[File], bool]
    read: Callable[[File], Vocabulary]


KINDS = [
    Kind("tokenizer.json", "a Hugging Face tokenizer", tokenizer_json.sniff, tokenizer_json.read),
    Kind("tiktoken", "a tiktoken rank list", ranks.sniff_list, ranks.read_list),
    Kind("tokenizer.pkl", "a pickled tiktoken encoding", ranks.sniff_pickle, ranks.read_pickle),
    Kind("tokenizer.bin", "a llama2.c tokenizer", tokenizer_bin.sniff, tokenizer_bin.read),
    Kind("tokenizer.model", "a SentencePiece model", sentencepiece_model.sniff, sentencepiece_model.read),
]


def kind_of(file: File) -> Kind | None:
    return next((kind for kind in KINDS if kind.sniff(file)), None)
