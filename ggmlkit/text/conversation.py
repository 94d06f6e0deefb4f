"""Messages to a prompt, by the model's chat template."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint import Vocabulary
from ..checkpoint.vocabulary import DEFAULT_TEMPLATE, ROLES
from ..errors import UnsupportedError, UsageError
from . import templates
from .channels import HARMONY, has_markers
from .content import Message as Message
from .content import in_parts, plain_texts
from .endings import ending_ids, special_ids

Variables = Mapping[str, Any] | None
TOOL_TEMPLATE = "tool_use"
TEMPLATE_SECONDS = 5
WATCHING_SECONDS = 0.25
TEMPLATE_MEMORY = 1 << 29
TEMPLATE_GROWTH = 1 << 20  # characters that a template may add to the messages
NANOCHAT_END = "<|assistant_end|>"


class Conversation(NamedTuple):
    name: str  # for messages
    messages: Sequence[Message]
    variables: Mapping[str, Any]


class Rendered(NamedTuple):
    text: str = ""
    error: str | None = None


def _is_over_limits(process: int, elapsed: float) -> bool:
    """Windows has no limits of the kind that the sandbox sets itself, and macOS does not enforce
    that on memory.
    """
    import psutil

    with suppress(psutil.Error):
        # Windows has a launcher.
        family = [psutil.Process(process), *psutil.Process(process).children(recursive=True)]
        # Wine gives this process's times for any other's.
        seconds = min(elapsed, sum(sum(each.cpu_times()[:2]) for each in family))
        memory = sum(each.memory_info().rss for each in family)
        if seconds > TEMPLATE_SECONDS or memory > TEMPLATE_MEMORY:
            for each in family:
                each.kill()
            return True
    return False


def _in_sandbox(template: str, *cases: Variables) -> list[Rendered]:
    """Its limit is on processor time, so a busy machine only makes it slower."""
    job: dict[str, Any] = {"template": template, "cases": cases, "path": sys.path}
    job |= {"seconds": TEMPLATE_SECONDS, "memory": TEMPLATE_MEMORY, "growth": TEMPLATE_GROWTH}
    command = [sys.executable, "-I", str(Path(__file__).with_name("sandbox.py"))]
    output = b""
    start = time.monotonic()
    with tempfile.TemporaryFile() as given:
        given.write(json.dumps(job).encode())
        given.seek(0)
        with subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            try:
                while process.returncode is None:
                    try:
                        output = process.communicate(timeout=WATCHING_SECONDS)[0]
                    except subprocess.TimeoutExpired:
                        if _is_over_limits(process.pid, time.monotonic() - start):
                            break
            finally:
                process.kill()
    try:
        return [Rendered(**result) for result in json.loads(output)]
    except ValueError:
        limits = f"{TEMPLATE_SECONDS} s of processor time or {TEMPLATE_MEMORY >> 20} MiB"
        return [Rendered(error=f"it needs more than {limits}")] * len(cases)


def syntax_error(template: str) -> str | None:
    return _in_sandbox(template, None)[0].error


def _rendered_cases(template: str, cases: Sequence[Mapping[str, Any]]) -> list[Rendered]:
    """A template for pictures may know only content in parts, and drop a plain text unsaid."""
    if "image" not in template:
        return _in_sandbox(template, *cases)

    def texts_kept(result: Rendered, case: Mapping[str, Any]) -> int:
        kept = sum(text.strip() in result.text for text in plain_texts(case["messages"]))
        return -1 if result.error else kept

    listed = [{**case, "messages": in_parts(case["messages"])} for case in cases]
    results = _in_sandbox(template, *cases, *listed)
    return [
        max(both, key=partial(texts_kept, case=case))
        for case, *both in zip(cases, results, results[len(cases) :])
    ]


def render(template: str, variables: Mapping[str, Any]) -> str:
    (result,) = _rendered_cases(template, [variables])
    if result.error:
        has_system = any(message["role"] == "system" for message in variables["messages"])
        remedy = "Try it without a system prompt, or replace" if has_system else "Replace"
        raise UnsupportedError(
            f"the model's chat template failed ({result.error}). "
            f"{remedy} it with: ggmlkit convert --meta tokenizer.chat_template=@FILE"
        )
    return result.text


def _known_templates(vocabulary: Vocabulary) -> dict[str, str]:
    return {DEFAULT_TEMPLATE: templates.LLAMA2} | vocabulary.templates


def _usual_name(vocabulary: Vocabulary, variables: Mapping[str, Any]) -> str:
    """Tools take the template for them, as in transformers."""
    has_own = "tools" in variables and TOOL_TEMPLATE in vocabulary.templates
    return TOOL_TEMPLATE if has_own else DEFAULT_TEMPLATE


def chosen_template(vocabulary: Vocabulary, name: str | None, variables: Mapping[str, Any]) -> str:
    known = _known_templates(vocabulary)
    name = name or _usual_name(vocabulary, variables)
    if name not in known:
        raise UsageError(
            f"the model has no chat template named {name}. Choose one of {', '.join(known)}."
        )
    if "messages" in variables:
        raise UsageError("messages is no variable to set. Give them one by one.")
    if not variables:
        return known[name]
    (parsed,) = _in_sandbox(known[name], None)
    unused = variables.keys() - parsed.text.split()
    if unused and not parsed.error:  # one that does not parse fails as it is rendered
        raise UsageError(
            f"the model's {name} chat template makes no use of {min(unused)}. Leave it out."
        )
    return known[name]


def _all_variables(
    vocabulary: Vocabulary, messages: Sequence[Message], variables: Variables
) -> dict[str, Any]:
    roles = {role: getattr(vocabulary, role) for role in ROLES}
    named = {
        f"{role}_token": "" if index is None else vocabulary.tokens[index]
        for role, index in roles.items()
    }
    usual = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    return {**usual, **named, **(variables or {})}


def prompt_text(
    vocabulary: Vocabulary,
    messages: Sequence[Message],
    template: str | None = None,
    variables: Variables = None,
) -> str:
    template = template or chosen_template(vocabulary, None, {})
    return render(template, _all_variables(vocabulary, messages, variables))


def render_all(vocabulary: Vocabulary, conversations: Sequence[Conversation]) -> list[Rendered]:
    """Each by its usual template, ready for a reply."""
    names = [_usual_name(vocabulary, each.variables) for each in conversations]
    results = {}
    for name in set(names):
        own = [each for each, wanted in zip(conversations, names) if wanted == name]
        cases = [_all_variables(vocabulary, each.messages, each.variables) for each in own]
        results[name] = iter(_rendered_cases(_known_templates(vocabulary)[name], cases))
    return [next(results[name]) for name in names]


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_with_texts(key, change): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def prompt_parts(
    vocabulary: Vocabulary,
    messages: Sequence[Message],
    template: str | None = None,
    variables: Variables = None,
    marks: Sequence[str] = (),
) -> list[str | int]:
    """Text and special ids, ready for the assistant's reply.

    Only the template can make a special token, or one of the `marks`.
    """
    specials = special_ids(vocabulary)
    specials |= {mark: vocabulary.ids[mark] for mark in marks if mark in vocabulary.ids}
    pattern = (
        "|".join(map(re.escape, sorted(filter(None, specials), key=len, reverse=True))) or "(?!)"
    )
    # A character that occurs nowhere goes inside each look-alike, and comes out again after the
    # split.
    used = set(
        json.dumps([messages, variables, vocabulary.templates, specials], ensure_ascii=False)
    )
    guard = next(mark for mark in map(chr, range(0xF0000, 0x110000)) if mark not in used)

    def guarded(text: str) -> str:
        return re.sub(pattern, lambda found: guard.join(found[0]), text)

    def unguarded(text: str) -> str:
        # As a template's tojson may write it.
        return text.replace(guard, "").replace(json.dumps(guard)[1:-1], "")

    messages = _with_texts(messages, guarded)
    pieces = re.split(
        f"({pattern})", prompt_text(vocabulary, messages, template, _with_texts(variables, guarded))
    )
    return [
        specials[piece] if n % 2 else unguarded(piece) for n, piece in enumerate(pieces) if piece
    ]


def chat_stop_ids(vocabulary: Vocabulary) -> frozenset[int]:
    ends = ending_ids(vocabulary) | {
        index for index in [vocabulary.ids.get(NANOCHAT_END)] if index is not None
    }
    if has_markers(vocabulary, HARMONY):
        return ends - {vocabulary.ids[marker] for marker in HARMONY}
    return ends
