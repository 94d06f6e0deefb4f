"""tiktoken vocabularies, where an id is a rank: Llama 3's list and nanochat's pickle."""

import base64
import binascii
import json
import re
from collections.abc import Mapping
from dataclasses import replace

from ...checkpoint import File, TokenType, Vocabulary
from ...checkpoint.vocabulary import spell, unspell
from ...errors import UnsupportedError
from ...text import templates
from ...text.splits import LLAMA3
from ..reading.documents import Document, whole
from ..reading.plain_text import decode_text
from ..torch.pickles import Call, Global, Instance, dump, load
from ..writing.target import Request

_LLAMA3_SPECIALS = {
    0: "begin_of_text", 1: "end_of_text", 4: "finetune_right_pad_id", 6: "start_header_id",
    7: "end_header_id", 8: "eom_id", 9: "eot_id", 10: "python_tag",
}  # fmt: skip
_ENCODING = Global("tiktoken.core", "Encoding")


def _vocabulary(
    file: File, ranks: Mapping[bytes, int], specials: Mapping[str, int], pattern: str
) -> Vocabulary:
    entries = [(rank, spell(token), TokenType.NORMAL) for token, rank in ranks.items()]
    entries += [(rank, token, TokenType.CONTROL) for token, rank in specials.items()]
    ids, tokens, types = zip(*sorted(entries)) if entries else ((), (), ())
    if not ids or ids != tuple(range(len(ids))):
        raise file.damaged("its token ranks have gaps or repeats")
    return Vocabulary(
        "ranks", tokens, types, splits=(pattern,), whole_words=True, origin=str(file.path)
    )


def sniff_list(file: File) -> bool:
    head = file.head(64)
    return bool(
        re.match(r"[A-Za-z0-9+/]+=* 0\s*\n", head.decode(json.detect_encoding(head), "replace"))
    )


def read_list(file: File) -> Vocabulary:
    ranks = {}
    for number, line in enumerate(decode_text(whole(file), file.path).splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token)] = int(rank)
        except (ValueError, binascii.Error):
            raise file.damaged(f"line {number} is not a token in base64 and its rank") from None
    return _as_llama3(_vocabulary(file, ranks, {}, LLAMA3))


def _as_llama3(ordinary: Vocabulary) -> Vocabulary:
    """The list holds neither the split pattern nor the 256 special tokens that follow it."""
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    specials = [f"<|{_LLAMA3_SPECIALS.get(offset) or next(reserved)}|>" for offset in range(256)]
    first = len(ordinary)
    return replace(
        ordinary,
        tokens=(*ordinary.tokens, *specials),
        types=ordinary.types + (TokenType.CONTROL,) * 256,
        bos=first,
        eos=first + 1,
        stops=(first + 9,),
        chat_template=templates.LLAMA3,
    )


def sniff_pickle(file: File) -> bool:
    return file.head(1) == b"\x80" and b"tiktoken" in file.head(64)


def read_pickle(file: File) -> Vocabulary:
    encoding = load(file, whole(file)).value
    if not (
        isinstance(encoding, Call)
        and encoding.function == _ENCODING
        and isinstance(encoding.state, dict)
    ):
        raise UnsupportedError(
            f"{file.path} holds no tiktoken vocabulary. Give the tokenizer that the model used."
        )
    state = Document(encoding.state, file.path)
    ranks = state.need("mergeable_ranks", dict)
    specials = state.need("special_tokens", dict)
    for table, kind in ((ranks, bytes), (specials, str)):
        if not all(type(token) is kind and type(rank) is int for token, rank in table.items()):
            raise file.damaged("its tokens or ranks are of the wrong type")
    bos = specials.get("<|bos|>", specials.get("<|endoftext|>"))
    return replace(
        _vocabulary(file, ranks, specials, state.need("pat_str", str)),
        bos=bos,
        eos=specials.get("<|assistant_end|>"),
        add_bos=bos is not None,
        chat_template=templates.NANOCHAT if "<|user_start|>" in specials else None,
    )


def _ranks(vocabulary: Vocabulary, request: Request) -> dict[bytes, int]:
    made = [vocabulary.ids.get(merge.replace(" ", "", 1), -1) for merge in vocabulary.merges]
    splits_alike = (
        vocabulary.kind != "characters" and vocabulary.whole_words and len(vocabulary.splits) == 1
    )
    if made != sorted(made) or not splits_alike or vocabulary.extra_rules:
        request.cannot_store("a tokenizer that does not merge as tiktoken does")
    request.refuse_normalisers(vocabulary)
    if vocabulary.nfc:
        request.cannot_store("the tokenizer's NFC step")
    return {unspell(token): rank for token, rank in vocabulary.of_type(TokenType.NORMAL).items()}


def as_list(vocabulary: Vocabulary) -> Vocabulary | None:
    """What a reader would get back from a rank list, if that splits and numbers text as the
    vocabulary does.
    """
    count = len(vocabulary) - 256
    ordinary = (
        vocabulary.types[:count] == (TokenType.NORMAL,) * count and vocabulary.bos == count > 0
    )
    if (
        not ordinary
        or vocabulary.splits != (LLAMA3,)
        or not vocabulary.whole_words
        or not vocabulary.add_bos
    ):
        return None
    return _as_llama3(vocabulary.resized(count))


def encode_list(vocabulary: Vocabulary, request: Request) -> bytes:
    return b"".join(
        b"%b %d\n" % (base64.b64encode(token), rank)
        for token, rank in _ranks(vocabulary, request).items()
    )


def encode_pickle(vocabulary: Vocabulary, request: Request) -> bytes:
    state = {
        "name": "rustbpe",
        "mergeable_ranks": _ranks(vocabulary, request),
        "pat_str": "".join(vocabulary.splits[:1]),
        "special_tokens": vocabulary.of_type(
            TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED
        ),
    }
    return dump(Instance(_ENCODING, state), protocol=3)
