"""Messages to a prompt, by the model's chat template."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UnsupportedError
from ..registry import TokenType, Vocabulary
from ..registry.vocabulary import ROLES
from . import templates
from .channels import HARMONY, has_markers

Message = Mapping[str, str]
TEMPLATE_SECONDS = 5
TEMPLATE_MEMORY = 1 << 29
TEMPLATE_GROWTH = 1 << 20  # characters that a template may add to the messages
# Many files fail to list these among their stop ids.
END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<turn|>", "<|assistant_end|>")
HARMONY_ENDS = ("<|return|>", "<|call|>")  # there <|end|> only ends a channel


def render(template: str, variables: Mapping[str, Any]) -> str:
    limits = {"seconds": TEMPLATE_SECONDS, "memory": TEMPLATE_MEMORY}
    job = {"template": template, "variables": variables, "path": sys.path, **limits}
    job["characters"] = TEMPLATE_GROWTH + 2 * len(json.dumps(variables))
    command = [sys.executable, "-I", str(Path(__file__).with_name("sandbox.py"))]
    try:
        done = subprocess.run(command, input=json.dumps(job).encode(), capture_output=True, timeout=TEMPLATE_SECONDS)
        result = json.loads(done.stdout)
    except (subprocess.TimeoutExpired, ValueError):
        result = {"error": f"it did not finish within {TEMPLATE_SECONDS} s and {TEMPLATE_MEMORY >> 20} MiB"}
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
    specials |= {vocabulary.tokens[index]: index for index in vocabulary.stop_ids}
    pattern = "|".join(map(re.escape, sorted(filter(None, specials), key=len, reverse=True))) or "(?!)"
    # A character that occurs nowhere goes inside each look-alike, and comes out again after the split.
    used = set("".join([*(message["content"] for message in messages), vocabulary.chat_template or "", *specials]))
    guard = next(mark for code in range(0xF0000, 0x110000) if (mark := chr(code)) not in used)
    guarded = [{**m, "content": re.sub(pattern, lambda found: guard.join(found[0]), m["content"])} for m in messages]
    pieces = re.split(f"({pattern})", prompt_text(vocabulary, guarded))
    return [specials[piece] if n % 2 else piece.replace(guard, "") for n, piece in enumerate(pieces) if piece]


def chat_stop_ids(vocabulary: Vocabulary) -> frozenset[int]:
    controls = vocabulary.of_type(TokenType.CONTROL)
    if has_markers(vocabulary, HARMONY):
        ends = {controls[token] for token in HARMONY_ENDS if token in controls}
        return (vocabulary.stop_ids | ends) - {vocabulary.ids[marker] for marker in HARMONY}
    return vocabulary.stop_ids | {controls[token] for token in END_OF_TURN if token in controls}
