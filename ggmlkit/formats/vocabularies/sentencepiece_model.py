"""SentencePiece's tokenizer.model, a protocol buffer."""

import re

from ...checkpoint import File, TokenType, Vocabulary
from ...text.sentencepiece import ORIGINAL, new_model
from ..reading.documents import whole

_BPE = 2


def sniff(file: File) -> bool:
    """A list of pieces, of which the first has a text and then a score or a type."""
    head = file.head(160)
    found = re.match(rb"(?s)\n.\n(.)", head)
    return bool(found and head[4 + found[1][0] :][:1] in (b"\x15", b"\x18"))


def read(file: File) -> Vocabulary:
    from google.protobuf.message import DecodeError

    data = whole(file)
    model = new_model()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise file.damaged("its SentencePiece model is cut short or malformed") from None
    trainer = model.trainer_spec
    normaliser = model.normalizer_spec
    tokens = tuple(piece.piece for piece in model.pieces)
    if not model.HasField("normalizer_spec") or set(map(type, tokens)) != {str}:
        raise file.damaged("its SentencePiece model is cut short or malformed")
    types = tuple(piece.type for piece in model.pieces)
    extra_rules = {
        "unigram or word model": trainer.model_type != _BPE,
        "Unicode normalisation": bool(normaliser.precompiled_charsmap),
        "removal of repeated spaces": normaliser.remove_extra_whitespaces,
        "space at the end of words": trainer.treat_whitespace_as_suffix,
    }
    bos, eos, pad = (
        n if 0 <= n < len(tokens) else None
        for n in (trainer.bos_id, trainer.eos_id, trainer.pad_id)
    )
    return Vocabulary(
        "sentencepiece",
        tokens,
        types,
        tuple(piece.score for piece in model.pieces),
        bos=bos,
        eos=eos,
        pad=pad,
        unk=types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in types else None,
        add_bos=bos is not None,
        add_space=normaliser.add_dummy_prefix,
        extra_rules=tuple(rule for rule, present in extra_rules.items() if present),
        symbols=frozenset(
            index for index, kind in enumerate(types) if kind == TokenType.USER_DEFINED
        ),
        originals={ORIGINAL: data},
        origin=str(file.path),
    )
