"""Legacy ggml and llama2.c keep a SentencePiece vocabulary as bare strings.

Token types go by position.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...checkpoint import Checkpoint, TokenType, Vocabulary
from ...checkpoint.vocabulary import SPACE
from ...errors import Error, listing
from ..writing.target import Request

ADDED_SCORE = -1000.0
_FIRST = [("<unk>", TokenType.UNKNOWN), ("<s>", TokenType.CONTROL), ("</s>", TokenType.CONTROL)]
_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
_BYTE_SPELLINGS = (
    [bytes([byte]) for byte in range(128)],
    [piece.encode() for piece in _BYTE_PIECES[:128]],
)


def restore(entries: Sequence[bytes], scores: Sequence[float], origin: str) -> Vocabulary:
    entries = list(entries)
    notes = []
    starts = (n for n in range(len(entries) - 255) if entries[n] in (b"\0", b"<0x00>"))
    first_byte = next((n for n in starts if entries[n : n + 128] in _BYTE_SPELLINGS), None)
    by_position = dict(enumerate(_FIRST))
    if first_byte is not None:
        by_position |= {
            first_byte + n: (piece, TokenType.BYTE) for n, piece in enumerate(_BYTE_PIECES)
        }
        if entries[first_byte + 128] == "\ufffd".encode():
            notes.append(
                "128 byte tokens were stored as U+FFFD, and have been rebuilt from their positions."
            )
    first_added = _first_added(scores) if scores else len(entries)
    pieces: dict[str, int] = {}
    for index, entry in enumerate(entries):
        piece, kind = by_position.get(index) or _piece(entry, index, added=index >= first_added)
        while piece in pieces:
            piece = f"[UNUSED{index}{piece}]"
            kind = TokenType.UNUSED
        pieces[piece] = kind
    if not any(scores):
        scores = _scores_by_position(list(pieces), max(by_position) + 1)
        notes.append(
            "the vocabulary has no scores, so they were rebuilt from the order of its tokens. "
            "If you have the original tokenizer.model, give it with --tokenizer."
        )
    unk, bos, eos = (index if index < len(entries) else None for index in range(3))
    return Vocabulary(
        "sentencepiece", tuple(pieces), tuple(pieces.values()), tuple(scores),
        bos=bos, eos=eos, unk=unk, origin=origin, notes=tuple(notes),
    )  # fmt: skip


def _piece(entry: bytes, index: int, *, added: bool) -> tuple[str, TokenType]:
    try:
        text = entry.decode()
    except UnicodeDecodeError:
        return f"[UNUSED{index}]", TokenType.UNUSED
    if not text:
        return f"<control{index}>", TokenType.CONTROL
    if text == f"[PAD{index}]":
        return text, TokenType.UNUSED
    return (text, TokenType.USER_DEFINED) if added else (text.replace(" ", SPACE), TokenType.NORMAL)


def _first_added(scores: Sequence[float]) -> int:
    """Added tokens come last, with a score that the ordinary ones pass through only once."""
    index = len(scores)
    while index > 1 and scores[index - 1] == ADDED_SCORE and scores[index - 2] != ADDED_SCORE + 1:
        index -= 1
    return index


def _scores_by_position(pieces: list[str], first: int) -> list[float]:
    """A trained vocabulary counts down from its first merge. Meta's demotes its runs of spaces."""
    scores = [float(min(0, first - index)) for index in range(len(pieces))]
    if first < len(pieces):
        scores[first] = -0.0  # as SentencePiece stores it
    is_metas = pieces[259:260] == [SPACE * 2] and pieces[29871:29872] == [SPACE]
    if is_metas:
        for index in range(first, len(pieces)):
            if not pieces[index].strip(SPACE):
                scores[index] = -1e9
    return scores


def legacy_entries(vocabulary: Vocabulary) -> list[bytes]:
    """Control tokens are stored empty. Any but BOS and EOS keep their text, as added tokens did."""
    fixed = {vocabulary.unk: " \u2047 ".encode(), vocabulary.bos: b"", vocabulary.eos: b""}
    return [fixed.get(index, vocabulary.token_bytes(index)) for index in range(len(vocabulary))]


def storable(checkpoint: Checkpoint, request: Request) -> Vocabulary | None:
    """The checkpoint's vocabulary, if a list of strings and scores can stand for it."""
    vocabulary = checkpoint.vocabulary
    if vocabulary is None:
        return None
    if vocabulary.kind != "sentencepiece":
        request.cannot_store(f"a {vocabulary.kind} tokenizer, only SentencePiece's")
        tokens = [
            vocabulary.token_bytes(index).decode(errors="replace")
            for index in range(len(vocabulary))
        ]
        scores = tuple(-float(index) for index in range(len(tokens)))
        return replace(vocabulary, kind="sentencepiece", tokens=tuple(tokens), scores=scores)
    request.refuse_extra_rules(vocabulary)
    if (vocabulary.bos, vocabulary.add_bos, vocabulary.add_space) != (1, True, True):
        request.cannot_store("a tokenizer that does not start each text with token 1 and a space")
    return vocabulary


def placeholder(size: int, request: Request) -> Vocabulary:
    if not request.lossy:
        raise Error(
            f"{request.to} files hold their vocabulary, and this model has none. "
            "Name one with --tokenizer, or pass --lossy to write placeholders."
        )
    request.warn("the vocabulary is made of placeholders. Run the result with --tokenizer.")
    return restore([b""] * min(3, size), [], "").resized(size)


def compare(source: Vocabulary, restored: Vocabulary, request: Request) -> None:
    """Warn of whatever a reader will not get back."""

    def merge_order(vocabulary: Vocabulary) -> list[int]:
        return sorted(
            source.of_type(TokenType.NORMAL).values(), key=lambda index: -vocabulary.scores[index]
        )

    if merge_order(source) != merge_order(restored):
        request.warn(
            f"{request.to} does not store scores, so text may split differently. "
            "Keep the tokenizer file."
        )
    warn_of_lost_settings(source, restored, request)


def warn_of_lost_settings(source: Vocabulary, restored: Vocabulary, request: Request) -> None:
    retyped = [
        token for token, old, new in zip(source.tokens, source.types, restored.types) if old != new
    ]
    if retyped:
        request.warn(
            f"{request.to} does not store token types, so {listing(retyped)} will be read as "
            "another kind."
        )
    stops = sorted(source.stop_ids - restored.stop_ids)
    if stops:
        request.warn(
            f"{request.to} does not store stop ids, so generation will not stop at "
            f"{listing(stops)}."
        )
    if source.suppressed:
        request.warn(
            f"{request.to} does not store suppressed tokens, so {listing(source.suppressed)} may "
            "be sampled."
        )
    if source.chat_template not in (None, restored.chat_template):
        request.warn(f"{request.to} does not store the chat template.")
