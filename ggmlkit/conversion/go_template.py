"""A chat template in Go's terms: it is rendered, and the text between the messages is taken."""

import re
from typing import NamedTuple

from ..checkpoint import Vocabulary
from ..errors import UnsupportedError
from ..text.conversation import prompt_text

_MARK = re.compile(r"MessageNumber\dEnds")


class Frame(NamedTuple):
    """What a template puts around the messages."""

    opening: str  # before the first message, where there is no system prompt
    with_system: list[str] | None  # before and after one. None if the template takes none
    before_reply: str
    after_reply: str
    closing: str  # after the last message


def _between(vocabulary: Vocabulary, turns: int, *, system: bool) -> list[str]:
    roles = ["user", "assistant"] * (turns - 1) + ["user"]
    if system:
        roles.insert(0, "system")
    messages = [
        {"role": role, "content": f"MessageNumber{number}Ends"} for number, role in enumerate(roles)
    ]
    text = prompt_text(vocabulary, messages)
    if _MARK.findall(text) != [message["content"] for message in messages]:
        raise UnsupportedError("it does not give each message once and in order")
    is_added = vocabulary.add_bos and vocabulary.bos is not None  # by Ollama too
    return _MARK.split(
        text.removeprefix(vocabulary.tokens[vocabulary.bos or 0] if is_added else "")
    )


def frame_of(vocabulary: Vocabulary) -> Frame:
    """From a conversation of three turns, which one of a single turn must bear out."""
    opening, before, after, *rest, closing = _between(vocabulary, 3, system=False)
    if rest != [before, after] or _between(vocabulary, 1, system=False) != [opening, closing]:
        raise UnsupportedError("it treats some turns differently from others")
    try:
        first, second, *rest = _between(vocabulary, 2, system=True)
    except UnsupportedError:
        return Frame(opening, None, before, after, closing)
    if rest != [before, after, closing]:
        raise UnsupportedError("a system prompt changes its later turns")
    return Frame(opening, [first, second], before, after, closing)


def _as_text(text: str) -> str:
    """An action that prints it, with nothing in it that Go's templates or the Modelfile could take
    for their own.
    """
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    plain = (
        escapes.get(char, char if " " <= char <= "~" else f"\\U{ord(char):08x}") for char in text
    )
    return '{{ "' + "".join(plain) + '" }}' if text else ""


def go_template(frame: Frame) -> str:
    """Each line starts with `{{-`, which takes away the line break before it."""
    before, after = frame.with_system or (frame.opening, "\n\n")
    return "\n".join(
        [
            "{{- if .System }}" + _as_text(before) + "{{ .System }}" + _as_text(after),
            "{{- else }}" + _as_text(frame.opening),
            "{{- end }}",
            "{{- $replied := false }}",
            "{{- range .Messages }}",
            '{{- if eq .Role "assistant" }}'
            + _as_text(frame.before_reply)
            + "{{ .Content }}{{ $replied = true }}",
            '{{- else if ne .Role "system" }}{{ if $replied }}'
            + _as_text(frame.after_reply)
            + "{{ end }}"
            + "{{ .Content }}{{ $replied = false }}",
            "{{- end }}",
            "{{- end }}",
            "{{- if not $replied }}" + _as_text(frame.closing) + "{{ end }}",
        ]
    )
