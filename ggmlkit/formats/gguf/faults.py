"""What llama.cpp would refuse, abort on or misread in a GGUF's general and tokenizer keys, whoever
wrote them.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import oslex

from ...checkpoint import Checkpoint, TokenType, Vocabulary
from ...checkpoint.vocabulary import BYTE_PIECE, DEFAULT_TEMPLATE
from ...errors import UnsupportedError, listing
from ...text.channels import HARMONY, has_markers
from ...text.conversation import prompt_parts, syntax_error
from ...text.endings import ending_ids
from ..writing.file_types import FILE_TYPES, GUESSED, main_type
from .container import alignment_of
from .pretokenizers import RULES, WHITESPACE

_ORIGINAL_TOKENIZER = ("--tokenizer", "ORIGINAL_FOLDER")
_DROP_SPACES = ("--meta", f"tokenizer.ggml.model={WHITESPACE}")
_TURN_MARK = re.compile(r"<[|｜][^\s<>]{1,40}>|<[^\s<>]{1,40}[|｜]>|<(?:start|end)_of_\w+>")
_MARKS_IN_TEXT = ("<|system|>", "<|user|>", "<|assistant|>")  # Zephyr and its heirs learnt these so
_ANSWER = "This is the answer"


class Fault(NamedTuple):
    cause: str
    # With which `ggmlkit convert` mends it. Words in capitals are for the user to fill in.
    flags: tuple[str, ...]
    fatal: bool = True  # llama.cpp does not load the file

    def command(self, stored: Checkpoint) -> str:
        return oslex.join(["ggmlkit", "convert", stored.name, "mended.gguf", *self.flags])


def repeated_tokens(vocabulary: Vocabulary) -> list[str]:
    if len(vocabulary.ids) == len(vocabulary):
        return []
    return [token for token, count in Counter(vocabulary.tokens).items() if token and count > 1]


def missing_bytes(vocabulary: Vocabulary) -> str | None:
    if (
        vocabulary.kind == "sentencepiece"
        and sum(bool(BYTE_PIECE.fullmatch(token)) for token in vocabulary.ids) < 256
    ):
        return (
            "the vocabulary lacks byte tokens, so llama.cpp aborts on a character that has no "
            "token of its own."
        )
    return None


def is_well_aligned(metadata: Mapping[str, Any]) -> bool:
    return (alignment_of(metadata) or 0).bit_count() == 1


def damage(stored: Checkpoint) -> Iterator[Fault]:
    """What no sound GGUF has."""
    if stored.vocabulary and (tokens := repeated_tokens(stored.vocabulary)):
        yield Fault(f"it holds the tokens {listing(map(repr, tokens))} more than once", ())
    if not is_well_aligned(stored.metadata):
        yield Fault("its general.alignment is no power of two", ())


def tokenizer_faults(stored: Checkpoint) -> Iterator[Fault]:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in stored.metadata.items()}
    model = str(keys.get("model", ""))
    rule = str(keys.get("pre", "default"))
    needed = ["model"]
    if model not in ("no_vocab", "none"):
        needed.append("tokens")
    if model == "gpt2":
        needed.append("merges")
    missing = [key for key in needed if key not in keys]
    if missing:
        yield Fault(f"it lacks the key tokenizer.ggml.{missing[0]}", _ORIGINAL_TOKENIZER)
    elif model == "gpt2" and rule not in ("default", *RULES):
        yield Fault(
            f"llama.cpp knows no pre-tokenizer {rule:.40}, unless it is very new",
            _ORIGINAL_TOKENIZER,
        )
    elif model == "gpt2" and rule == WHITESPACE:
        yield Fault(
            "its pre-tokenizer keeps spaces, and llama.cpp aborts on two in a row",
            _DROP_SPACES,
            fatal=False,
        )
    elif model == "gpt2" and "pre" not in keys:
        yield Fault(
            "it names no pre-tokenizer, so text may be split wrongly",
            _ORIGINAL_TOKENIZER,
            fatal=False,
        )


def _conversation(vocabulary: Vocabulary) -> list[str | int]:
    turns = [("user", "A question"), ("assistant", _ANSWER), ("user", "Another")]
    try:
        return prompt_parts(vocabulary, [{"role": role, "content": text} for role, text in turns])
    except UnsupportedError:  # it may want other messages than these
        return []


def _end_of_turn(parts: Sequence[str | int]) -> int | None:
    """The special token that the template puts straight after an answer."""
    for part, following in pairwise(parts):
        if (
            isinstance(part, str)
            and re.search(rf"{_ANSWER}\s*\Z", part)
            and isinstance(following, int)
        ):
            return following
    return None


def _foreign_marks(parts: Sequence[str | int], vocabulary: Vocabulary) -> list[str]:
    texts = [part for part in parts if isinstance(part, str)]
    marks = dict.fromkeys(mark for text in texts for mark in _TURN_MARK.findall(text))
    whole = vocabulary.of_type(TokenType.USER_DEFINED)
    return [mark for mark in marks if mark not in whole and mark not in _MARKS_IN_TEXT]


def _rendering_faults(parts: Sequence[str | int], vocabulary: Vocabulary) -> Iterator[Fault]:
    replacing = ("--meta", "tokenizer.chat_template=@FILE")
    marks = _foreign_marks(parts, vocabulary)
    if marks:
        cause = (
            f"the chat template marks turns with {listing(marks)}, which this vocabulary has no "
            "special token for"
        )
        yield Fault(cause, replacing, fatal=False)
    # llama.cpp takes one BOS off a template's text, if it adds one itself.
    if list(parts[:2]) == [vocabulary.bos] * 2:
        yield Fault(
            "the chat template starts with BOS twice, so it is doubled", replacing, fatal=False
        )


def template_faults(vocabulary: Vocabulary) -> Iterator[Fault]:
    for name, template in vocabulary.templates.items():
        error = syntax_error(template)
        if error:
            key = "tokenizer.chat_template" + ("" if name == DEFAULT_TEMPLATE else f".{name}")
            yield Fault(
                f"the {name} chat template does not compile ({error})",
                ("--meta", f"{key}=@FILE"),
                fatal=False,
            )
    parts = _conversation(vocabulary) if vocabulary.chat_template else []
    yield from _rendering_faults(parts, vocabulary)
    end = _end_of_turn(parts)
    if (
        end is not None
        and end not in ending_ids(vocabulary)
        and not has_markers(vocabulary, HARMONY)
    ):
        cause = (
            f"the chat template ends a turn with {vocabulary.tokens[end]}, which is no stop "
            "token, so replies run on"
        )
        yield Fault(cause, ("--meta", f"tokenizer.ggml.eot_token_id={end}"), fatal=False)


def file_type_faults(stored: Checkpoint) -> Iterator[Fault]:
    """Mixes and their fallbacks vary, so only floats and codes can be told apart."""
    stated = str(stored.metadata.get("general.file_type"))
    label = next((name for name, number in FILE_TYPES.items() if str(number) == stated), None)
    matrices = [tensor for tensor in stored.tensors.values() if len(tensor.shape) > 1]
    if label is None or stated == str(GUESSED) or not matrices:
        return
    says_quantised = "q" in label or "fp4" in label
    if all(tensor.storage.quantised != says_quantised for tensor in matrices):
        cause = (
            f"general.file_type says {label}, and most weights are "
            f"{main_type(stored.tensors.values())}"
        )
        yield Fault(cause, ("--remove-meta", "general.file_type"), fatal=False)
