"""Messages to a prompt, by the model's chat template."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UnsupportedError
from ..registry import TokenType, Vocabulary
from ..registry.vocabulary import ROLES
from . import templates
from .channels import HARMONY, has_markers
from .endings import ending_ids

Message = Mapping[str, str]
TEMPLATE_SECONDS = 5
WATCHING_SECONDS = 0.25
TEMPLATE_MEMORY = 1 << 29
TEMPLATE_GROWTH = 1 << 20  # characters that a template may add to the messages
NANOCHAT_END = "<|assistant_end|>"


def _is_over_limits(process: int) -> bool:
    """Windows has no limits of the kind that the sandbox sets itself, and macOS does not enforce that on memory."""
    import psutil

    with suppress(psutil.Error):
        family = [psutil.Process(process), *psutil.Process(process).children(recursive=True)]  # Windows has a launcher
        seconds = sum(sum(each.cpu_times()[:2]) for each in family)
        if seconds > TEMPLATE_SECONDS or sum(each.memory_info().rss for each in family) > TEMPLATE_MEMORY:
            for each in family:
                each.kill()
            return True
    return False


def _in_sandbox(template: str, variables: Mapping[str, Any] | None) -> dict[str, str]:
    """Its limit is on processor time, so a busy machine only makes it slower."""
    job: dict[str, Any] = {"template": template, "variables": variables, "path": sys.path}
    job |= {"seconds": TEMPLATE_SECONDS, "memory": TEMPLATE_MEMORY}
    job["characters"] = TEMPLATE_GROWTH + 2 * len(json.dumps(variables))
    command, output = [sys.executable, "-I", str(Path(__file__).with_name("sandbox.py"))], b""
    with tempfile.TemporaryFile() as given:
        given.write(json.dumps(job).encode())
        given.seek(0)
        with subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            try:
                while process.returncode is None:
                    try:
                        output = process.communicate(timeout=WATCHING_SECONDS)[0]
                    except subprocess.TimeoutExpired:
                        if _is_over_limits(process.pid):
                            break
            finally:
                process.kill()
    try:
        return dict(json.loads(output))
    except ValueError:
        return {"error": f"it needs more than {TEMPLATE_SECONDS} s of processor time or {TEMPLATE_MEMORY >> 20} MiB"}


def syntax_error(template: str) -> str | None:
    return _in_sandbox(template, None).get("error")


def render(template: str, variables: Mapping[str, Any]) -> str:
    result = _in_sandbox(template, variables)
    if "error" in result:
        has_system = any(message["role"] == "system" for message in variables["messages"])
        remedy = "Try it without a system prompt, or replace" if has_system else "Replace"
        raise UnsupportedError(
            f"the model's chat template failed ({result['error']}). "
            f"{remedy} it with: ggmlkit convert --meta tokenizer.chat_template=@FILE"
        )
    return str(result["text"])


def prompt_text(vocabulary: Vocabulary, messages: Sequence[Message]) -> str:
    roles = {role: getattr(vocabulary, role) for role in ROLES}
    named = {f"{role}_token": "" if index is None else vocabulary.tokens[index] for role, index in roles.items()}
    variables = {"messages": messages, "add_generation_prompt": True, **named}
    return render(vocabulary.chat_template or templates.LLAMA2, variables)


def prompt_parts(vocabulary: Vocabulary, messages: Sequence[Message]) -> list[str | int]:
    """Text and special ids, ready for the assistant's reply. Only the template can make a special token."""
    specials = vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
    specials |= {vocabulary.tokens[index]: index for index in ending_ids(vocabulary)}
    pattern = "|".join(map(re.escape, sorted(filter(None, specials), key=len, reverse=True))) or "(?!)"
    # A character that occurs nowhere goes inside each look-alike, and comes out again after the split.
    used = set("".join([*(message["content"] for message in messages), vocabulary.chat_template or "", *specials]))
    guard = next(mark for code in range(0xF0000, 0x110000) if (mark := chr(code)) not in used)
    guarded = [{**m, "content": re.sub(pattern, lambda found: guard.join(found[0]), m["content"])} for m in messages]
    pieces = re.split(f"({pattern})", prompt_text(vocabulary, guarded))
    return [specials[piece] if n % 2 else piece.replace(guard, "") for n, piece in enumerate(pieces) if piece]


def chat_stop_ids(vocabulary: Vocabulary) -> frozenset[int]:
    ends = ending_ids(vocabulary) | {index for index in [vocabulary.ids.get(NANOCHAT_END)] if index is not None}
    return ends - {vocabulary.ids[marker] for marker in HARMONY} if has_markers(vocabulary, HARMONY) else ends
