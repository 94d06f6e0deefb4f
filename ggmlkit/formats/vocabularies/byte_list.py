"""ggml's example programs keep a byte-level BPE as a bare list of tokens.

The rest follows from their order.
"""

import re
from collections.abc import Sequence

from ...checkpoint import TokenType, Vocabulary
from ...checkpoint.vocabulary import spell, unspell
from ...text.splits import GPT2, canonical
from ..writing.target import Request
from .piece_list import warn_of_lost_settings

_LOST = "\ufffd".encode()  # what a converter that decoded each token made of half a character
_SPECIAL = re.compile(rb"<\|[\w -]+\|>")
_SPACES = re.compile(rb" {2,}")
_TIDIED = (b".", b",", b"!", b"?", b"'", b"n't")  # decoding also dropped the space before these
_ALPHABET = sorted((bytes([byte]) for byte in range(256)), key=spell)
# A vocabulary starts with all bytes or, as GPT-NeoX's does, with those that UTF-8 can contain.
_ALPHABETS = (_ALPHABET, [byte for byte in _ALPHABET if byte[0] < 0xF5 and byte not in b"\xc0\xc1"])
_END_OF_TEXT = "<|endoftext|>"


def restore(stored: Sequence[bytes], origin: str, *, as_latin1: bool) -> Vocabulary:
    """With `as_latin1`, each byte is stored as the UTF-8 of the character of that number."""
    entries = [_from_latin1(entry) for entry in stored] if as_latin1 else list(stored)
    notes = [
        "the file has only a list of tokens. Their merges were rebuilt from their order, and "
        "GPT-2's way of splitting text is assumed. If you have the original tokenizer.json, give "
        "it with --tokenizer."
    ]
    if _restore_alphabet(entries):
        lost = _undo_decoding(entries)
        notes.append(
            "its converter garbled tokens that hold part of a character. Single bytes were "
            f"rebuilt by position and {lost:,} longer ones are lost, so text outside ASCII may "
            "split differently from the original's."
        )
    ranks = {entry: index for index, entry in reversed(list(enumerate(entries)))}
    pairs = [_last_merge(entry, index, ranks) for index, entry in enumerate(entries)]
    first_added = _first_added(entries, pairs)
    tokens: dict[str, TokenType] = {}
    for index, entry in enumerate(entries):
        token, kind = _token(entry, added=index >= first_added)
        if not token or token in tokens or token == f"[PAD{index}]":
            token = f"[PAD{index}]"
            kind = TokenType.UNUSED
        tokens[token] = kind
    types = tuple(tokens.values())
    merged = (pair for pair, kind in zip(pairs, types) if pair and kind == TokenType.NORMAL)
    end = list(tokens).index(_END_OF_TEXT) if _END_OF_TEXT in tokens else None
    return Vocabulary(
        "bpe", tuple(tokens), types,
        merges=tuple(f"{spell(left)} {spell(right)}" for left, right in merged), splits=(GPT2,),
        bos=end, eos=end, add_bos=False, origin=origin, notes=tuple(notes),
    )  # fmt: skip


def _from_latin1(entry: bytes) -> bytes:
    return bytes(ord(character) & 0xFF for character in entry.decode(errors="replace"))


def _restore_alphabet(entries: list[bytes]) -> bool:
    """Put back the single bytes above 127, if they were garbled."""
    first = entries.index(b"!") if b"!" in entries else 0
    for alphabet in _ALPHABETS:
        place = slice(first, first + len(alphabet))
        if entries[place] == [byte if byte.isascii() else _LOST for byte in alphabet]:
            entries[place] = alphabet
            return True
    return False


def _undo_decoding(entries: list[bytes]) -> int:
    """Give back dropped spaces, and empty the tokens that cannot be known.

    Returns how many those are.
    """
    seen = set()
    lost = 0
    for index, entry in enumerate(entries):
        if _LOST in entry:
            entries[index] = b""
            lost = lost + 1
        elif entry in seen and entry.startswith(_TIDIED):
            entries[index] = b" " + entry
        seen.add(entry)
    return lost


def _last_merge(entry: bytes, rank: int, ranks: dict[bytes, int]) -> tuple[bytes, bytes] | None:
    """The two parts that are left of a token when all earlier merges have run on its bytes, if two
    are.
    """
    if ranks[entry] != rank:
        return None
    parts = [bytes([byte]) for byte in entry]
    while len(parts) > 2:
        best, place = min(
            (ranks.get(parts[n] + parts[n + 1], rank), n) for n in range(len(parts) - 1)
        )
        if best >= rank:
            return None
        parts[place : place + 2] = [parts[place] + parts[place + 1]]
    if len(parts) == 2 and all(part in ranks for part in parts):
        return (parts[0], parts[1])
    return None


def _first_added(entries: list[bytes], pairs: list[tuple[bytes, bytes] | None]) -> int:
    """Added tokens come last, and no merge makes them.

    Runs of spaces among them may only seem merged.
    """
    first = len(entries)
    for index in reversed(range(len(entries))):
        entry = entries[index]
        if len(entry) == 1 or (pairs[index] and not _SPACES.fullmatch(entry)):
            break
        if entry and not pairs[index] and not _SPECIAL.fullmatch(entry):
            first = index
    while (
        0 < first < len(entries)
        and _SPACES.fullmatch(entries[first])
        and _SPACES.fullmatch(entries[first - 1])
    ):
        first -= 1
    return first


def _token(entry: bytes, *, added: bool) -> tuple[str, TokenType]:
    if _SPECIAL.fullmatch(entry):
        return entry.decode(), TokenType.CONTROL
    text = entry.decode(errors="replace")
    if added and text.encode() == entry:
        return (text, TokenType.USER_DEFINED)
    return (spell(entry), TokenType.NORMAL)


def stored_entries(vocabulary: Vocabulary, request: Request, *, as_latin1: bool) -> list[bytes]:
    """The list to store. What a reader will not get back from it is refused, or gets a warning."""
    if vocabulary.kind == "other":  # a list that was never restored
        return [unspell(token) for token in vocabulary.tokens]
    if vocabulary.kind not in ("bpe", "ranks") or tuple(map(canonical, vocabulary.splits)) != (
        GPT2,
    ):
        request.cannot_store("a tokenizer that does not split text as GPT-2's does")
    request.refuse_extra_rules(vocabulary)
    request.refuse_normalisers(vocabulary)
    if vocabulary.add_bos:
        request.cannot_store("a tokenizer that starts each text with a token")
    if vocabulary.nfc:
        request.warn(
            f"{request.to} does not store the tokenizer's NFC step, so decomposed accents split "
            "differently."
        )
    entries = [vocabulary.token_bytes(index) for index in range(len(vocabulary))]
    restored = restore(entries, "", as_latin1=False)
    if restored.merges != vocabulary.merge_list():
        request.warn(
            f"{request.to} does not store merges, so text may split differently. "
            "Keep the tokenizer file."
        )
    warn_of_lost_settings(vocabulary, restored, request)
    return [entry.decode("latin-1").encode() for entry in entries] if as_latin1 else entries
