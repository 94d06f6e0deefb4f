"""Any scored vocabulary as a SentencePiece model, for that library to run or for a file."""

from collections.abc import Callable
from typing import Any

from ..checkpoint import TokenType, Vocabulary
from ..checkpoint.vocabulary import BYTE_PIECE, ROLES, SPACE
from ..errors import DamagedError

ORIGINAL = "tokenizer.model"


def new_model() -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto()


def _acceptable(vocabulary: Vocabulary) -> dict[str, int]:
    """Pieces and types as the library demands them: distinct, not empty, one unknown, all bytes or
    none.
    """
    bytes_named = {token for token in vocabulary.ids if BYTE_PIECE.fullmatch(token)}
    unknown = vocabulary.unk or 0
    pieces: dict[str, int] = {}
    for index, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.types)):
        if index == unknown:
            kind = TokenType.UNKNOWN
        elif token in bytes_named and len(bytes_named) == 256:
            kind = TokenType.BYTE
        elif kind in (TokenType.UNKNOWN, TokenType.BYTE, 0):
            kind = TokenType.CONTROL
        # The library matches them once spaces have been replaced.
        elif kind == TokenType.USER_DEFINED:
            token = token.replace(" ", SPACE)
        while (
            not token
            or token in pieces
            or "\0" in token
            or token.encode(errors="ignore").decode() != token
        ):
            token = f"[UNUSED{index}{token if token in pieces else ''}]"
            kind = kind if index == unknown else TokenType.UNUSED
        pieces[token] = kind
    return pieces


def serialise(vocabulary: Vocabulary) -> bytes:
    model = new_model()
    pieces = _acceptable(vocabulary)
    if ORIGINAL in vocabulary.originals:
        model.ParseFromString(vocabulary.originals[ORIGINAL])
        stated = (
            model.trainer_spec.bos_id,
            model.trainer_spec.eos_id,
            model.normalizer_spec.add_dummy_prefix,
        )
        wanted = (
            *(-1 if index is None else index for index in (vocabulary.bos, vocabulary.eos)),
            vocabulary.add_space,
        )
        if stated == wanted and [(piece.piece, piece.type) for piece in model.pieces] == list(
            pieces.items()
        ):
            return vocabulary.originals[ORIGINAL]
        del model.pieces[:]
    else:
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.normalizer_spec.name = "identity"
        model.normalizer_spec.remove_extra_whitespaces = False
    model.normalizer_spec.add_dummy_prefix = vocabulary.add_space
    model.trainer_spec.vocab_size = len(pieces)
    model.trainer_spec.byte_fallback = TokenType.BYTE in pieces.values()
    for role in ROLES:
        index = getattr(vocabulary, role)
        setattr(model.trainer_spec, f"{role}_id", -1 if index is None else index)
        if index is not None:
            setattr(model.trainer_spec, f"{role}_piece", list(pieces)[index])
    for (piece, kind), score in zip(pieces.items(), vocabulary.scores):
        model.pieces.add(piece=piece, score=score, type=kind)
    data: bytes = model.SerializeToString()
    return data


def encoder(vocabulary: Vocabulary) -> Callable[[str], list[int]]:
    import sentencepiece

    try:
        processor = sentencepiece.SentencePieceProcessor(model_proto=serialise(vocabulary))
    except (RuntimeError, ValueError) as error:
        raise DamagedError(
            f"SentencePiece rejects the vocabulary: {error}. Give another with --tokenizer."
        ) from None
    encode: Callable[[str], list[int]] = processor.encode
    return encode
