"""Ollama's Modelfile, which follows the GGUF as it is written.

Ollama takes a built-in RENDERER before a TEMPLATE. With neither, it runs the GGUF's own template
from version 0.30 on, and before that gives the model raw text.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from ..checkpoint import Checkpoint, TokenType, Vocabulary
from ..errors import UnsupportedError, UsageError
from ..formats import adapter_files, gguf
from ..formats.gguf.container import GgufFile
from ..formats.writing import receipts
from ..formats.writing.output import OutputFile
from ..formats.writing.target import Request
from ..text.conversation import chat_stop_ids
from .go_template import frame_of, go_template

RUNS_JINJA = "0.30.0"
_BEYOND_PLAIN_CHAT = re.compile(r"\btools\b|think|reasoning|strftime_now")
_NEWER_TOWERS = ("qwen3", "qwen4", "gemma4")
_QWEN35_MARKS = ("<|im_start|>", "<function=", "<think>")


def _without_template(cause: str, request: Request) -> list[str]:
    request.warn(
        f"the Modelfile has no TEMPLATE, since {cause}. So it needs Ollama {RUNS_JINJA} or later, "
        "which runs the whole chat template in the GGUF."
    )
    return [f"REQUIRES {RUNS_JINJA}"]


def _template(model: Checkpoint, request: Request) -> list[str]:
    vocabulary = model.require_vocabulary()
    template = vocabulary.chat_template
    if model.architecture == "gemma4":
        if "<|turn>" not in (template or ""):
            request.warn(
                "Ollama gives every gemma4 file its built-in renderer, and no Modelfile turns that "
                "off. It will not use this model's own chat template: run it with llama-server."
            )
        return []
    if not template:
        return ["TEMPLATE {{ .Prompt }}"]
    is_qwen35 = (model.architecture or "").startswith("qwen35")
    if is_qwen35 and all(mark in template for mark in _QWEN35_MARKS):
        return ["RENDERER qwen3.5", "PARSER qwen3.5"]
    if _BEYOND_PLAIN_CHAT.search(template) or "tool_use" in vocabulary.templates:
        return _without_template("one would lose the model's tools, thinking or date", request)
    try:
        frame = frame_of(vocabulary)
    except UnsupportedError as cause:
        return _without_template(f"Go's terms cannot say what the template does ({cause})", request)
    if frame.with_system is None:
        request.warn(
            "the chat template takes no system prompt, "
            "so the Modelfile puts one before the first message."
        )
    return [f'TEMPLATE """{go_template(frame)}"""']


def _for_pictures(model: Checkpoint, request: Request) -> list[str]:
    """Ollama 0.24 gives any model with an mmproj to a llama.cpp that is too old for some."""
    if not (model.architecture or "").startswith(_NEWER_TOWERS):
        return []
    request.warn(
        f"with its mmproj, this model needs Ollama {RUNS_JINJA} or later. "
        "For an older one, give --no-mmproj."
    )
    return [f"REQUIRES {RUNS_JINJA}"]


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


def _parameters(model: Checkpoint) -> list[str]:
    lines = []
    for name, value in model.sampling.items():
        number = str(int(value)) if name == "top_k" else f"{value:g}"
        lines.append(f"PARAMETER {name} {number}")
    return lines


@dataclass
class Modelfile:
    base: Checkpoint | None  # of an adapter
    is_alone: bool  # with several outputs, each one's is named after it
    force: bool
    mmproj: Path | None = None
    _content: bytes = b""  # which no later choice of types changes

    def _lines(self, written: Checkpoint, request: Request) -> list[str]:
        folder = request.path.parent
        own = _path(request.path, folder)
        lines = [f"FROM {own}"]
        if self.mmproj:
            lines.append(f"FROM {_path(self.mmproj, folder)}")
            lines += _for_pictures(written, request)
        if adapter_files.is_adapter(written):
            if self.base is None or self.base.format != "gguf":
                raise UsageError(
                    "an adapter's Modelfile names its base, so --base must be a GGUF. "
                    "Convert the base first."
                )
            lines = [f"FROM {_path(self.base.files[0], folder)}", f"ADAPTER {own}"]
            written = self.base
        stops = _stops(written.require_vocabulary())
        return [
            *dict.fromkeys([*lines, *_template(written, request), *stops]),
            *_parameters(written),
        ]

    def _place(self, request: Request) -> Path:
        name = "Modelfile"
        if not self.is_alone:
            name = f"{request.path.name.removesuffix('.gguf')}.Modelfile"
        path = request.path.with_name(name)
        is_edited = (
            path.is_file() and not receipts.is_ours(path) and path.read_bytes() != self._content
        )
        if not (is_edited and self.force):
            return path
        request.warn(f"{path} may have been edited, so it stays. The new one is {name}.new.")
        return path.with_name(f"{name}.new")

    def beside(self, file: OutputFile, request: Request) -> OutputFile:
        if not isinstance(file, GgufFile) or file.path != request.path or not file.has_tensors:
            raise UsageError(
                "--modelfile goes with a model in one GGUF. Leave it out, or write that."
            )
        if not self._content:
            lines = self._lines(gguf.describe(file.metadata, {}, (request.path,)), request)
            self._content = "".join(f"{line}\n" for line in lines).encode()
        return OutputFile(self._place(request), self._content, shared=True)
