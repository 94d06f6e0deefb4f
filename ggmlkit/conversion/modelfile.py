"""Ollama's Modelfile.

Its templates are Go's, so the model's own is rendered and the text between messages taken.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..checkpoint import Checkpoint, TokenType, Vocabulary
from ..errors import UnsupportedError, UsageError
from ..formats import adapter_files
from ..formats.gguf.vocabulary_keys import TEMPLATE
from ..formats.writing.target import Request
from ..text.conversation import chat_stop_ids, prompt_text
from ..translation import canonical_if_sound

_MARK = re.compile(r"MessageNumber\dEnds")


class Frame(NamedTuple):
    """What a template puts around the messages."""

    opening: str  # before the first message, where there is no system prompt
    with_system: list[str] | None  # before and after one. None if the template takes none
    before_reply: str
    after_reply: str
    closing: str  # after the last message


def _between(vocabulary: Vocabulary, turns: int, *, system: bool) -> list[str]:
    roles = ["system"] * system + ["user", "assistant"] * (turns - 1) + ["user"]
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


def _frame(vocabulary: Vocabulary) -> Frame:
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


def _go_template(frame: Frame) -> str:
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


def _template(vocabulary: Vocabulary, request: Request) -> list[str]:
    if not vocabulary.chat_template:
        return ["TEMPLATE {{ .Prompt }}"]
    try:
        frame = _frame(vocabulary)
    except UnsupportedError as cause:
        request.warn(
            "the Modelfile has no TEMPLATE, since the chat template cannot be put in Go's terms: "
            f"{cause}. A recent Ollama uses the one in the GGUF."
        )
        return []
    extras = {
        "tools": "tools",
        "thinking": "the switch for thinking",
        "strftime_now": "a date that moves on",
    }
    lacking = [what for word, what in extras.items() if word in vocabulary.chat_template]
    if lacking:
        request.warn(
            f"the Modelfile's TEMPLATE is for plain chat, without {' or '.join(lacking)}. "
            "If you remove it, a recent Ollama uses the whole template in the GGUF."
        )
    if frame.with_system is None:
        request.warn(
            "the chat template takes no system prompt, so the Modelfile puts one before the first "
            "message."
        )
    return [f'TEMPLATE """{_go_template(frame)}"""']


def _is_quotable(text: str) -> bool:
    return bool(text) and text.isprintable() and '"' not in text


def _path(path: Path, folder: Path) -> str:
    """Ollama takes a name for a pattern, and has no escapes."""
    text = f"./{path.name}" if path.parent.absolute() == folder.absolute() else str(path.absolute())
    if not _is_quotable(text) or re.search(r"[*?[]", text):
        raise UsageError(
            f"a Modelfile cannot name {path}. Use a name without quotes, brackets, * or ?."
        )
    return f'"{text}"' if " " in text else text


def _stops(vocabulary: Vocabulary) -> list[str]:
    ends = sorted(
        index for index in chat_stop_ids(vocabulary) if vocabulary.types[index] != TokenType.NORMAL
    )
    return [
        f'PARAMETER stop "{vocabulary.tokens[index]}"'
        for index in ends
        if _is_quotable(vocabulary.tokens[index])
    ]


def modelfile(source: Checkpoint, base: Checkpoint | None, request: Request) -> str:
    """For the GGUF that `request` writes. If that is an adapter, `base` is its model."""
    if request.to != "gguf" or (request.parts or 1) > 1 or not source.tensors:
        raise UsageError("--modelfile goes with a model in one GGUF. Leave it out, or write that.")
    folder = request.path.parent
    if adapter_files.is_adapter(source):
        if base is None or base.format != "gguf":
            raise UsageError(
                "an adapter's Modelfile names its base, so --base must be a GGUF. "
                "Convert the base first."
            )
        lines = [f"FROM {_path(base.files[0], folder)}", f"ADAPTER {_path(request.path, folder)}"]
    else:
        lines = [f"FROM {_path(request.path, folder)}"]
    model = canonical_if_sound(base or source)
    vocabulary = model.require_vocabulary()
    vocabulary = replace(
        vocabulary, chat_template=request.meta.get(TEMPLATE, vocabulary.chat_template)
    )
    lines += [*_template(vocabulary, request), *_stops(vocabulary)]
    lines += [f"PARAMETER {name} {value:g}" for name, value in model.sampling.items()]
    return "\n".join(lines) + "\n"
