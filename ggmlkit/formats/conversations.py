"""Conversations as people save them: one in a JSON file, or one on each line of a training set."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import Error
from ..text.conversation import Conversation, Message
from .reading.documents import Document, parse_json, read_json
from .reading.plain_text import read_text

_LISTS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'


def _text(turn: Document, key: str) -> str:
    """OpenAI's form may have a list of parts."""
    if not isinstance(turn.values.get(key), list):
        return turn.get(key, "")
    parts = turn.sections(key)
    if any(part.get("type", "text") != "text" for part in parts):
        raise Error(f"{turn.origin} has a part that is not text. Leave that turn out.")
    return "".join(part.get("text", "") for part in parts)


def _role(turn: Document, key: str) -> str:
    role = turn.need(key, str).strip().lower()
    if not re.fullmatch("[a-z_]+", role):
        raise turn.wrong(key, "a role such as user or assistant")
    return _SHAREGPT_ROLES.get(role, role) if key == "from" else role


def _call(call: Document) -> dict[str, Any]:
    """Templates take arguments as an object, where OpenAI's form has JSON text."""
    function = call.section("function") if "function" in call else call
    arguments = function.values.get("arguments", {})
    if isinstance(arguments, str):
        arguments = parse_json(arguments or "{}", f"a tool call in {call.origin}")
    stated = {"name": function.need("name", str), "arguments": arguments}
    return {"type": "function", "function": stated} | (
        {"id": call.values["id"]} if "id" in call else {}
    )


def _message(turn: Document) -> Message:
    if "from" in turn:
        return {"role": _role(turn, "from"), "content": _text(turn, "value")}
    stated = {key: value for key, value in turn.values.items() if value is not None}
    message = stated | {"role": _role(turn, "role"), "content": _text(turn, "content")}
    if "tool_calls" in turn:
        message["tool_calls"] = [_call(call) for call in turn.sections("tool_calls")]
    elif "content" not in turn:
        raise turn.wrong("content", "text")
    return message


def _turns(record: Document) -> list[Document]:
    for key in _LISTS:
        if key in record:
            return record.sections(key)
    if isinstance(record.values.get("prompt"), list):
        return [*record.sections("prompt"), *record.sections("completion")]
    asked = [record.get(key, "") for key in ("prompt", "instruction", "input")]
    texts = {
        "user": "\n\n".join(filter(None, asked)),
        "assistant": record.get("completion", record.get("output", "")),
    }
    if not all(texts.values()):
        return []
    return [
        Document({"role": role, "content": text}, record.origin) for role, text in texts.items()
    ]


def _conversation(values: Any, origin: str) -> Conversation:
    record = Document(values if isinstance(values, dict) else {"messages": values}, origin)
    messages = [_message(turn) for turn in _turns(record)]
    if not messages:
        raise Error(f"{origin} holds no conversation. Give one like {_EXAMPLE}.")
    variables = dict(record.section("chat_template_kwargs").values)
    tools = record.values.get("tools")
    if tools:
        variables["tools"] = (
            parse_json(tools, f"the tools of {origin}") if isinstance(tools, str) else tools
        )
    return Conversation(origin, messages, variables)


def read_conversation(path: Path) -> Conversation:
    return _conversation(read_json(path), str(path))


def _records(path: Path) -> Iterator[tuple[Any, str]]:
    text = read_text(path)
    lines = re.split(r"\r\n?|\n", text)
    if path.suffix.lower() == ".json" or lines[0].strip() in ("[", "{"):
        values = parse_json(text, path)
        is_one = not isinstance(values, list) or any(
            isinstance(each, dict) and each.keys() & {"role", "from"} for each in values
        )
        yield from (
            (each, f"item {n} of {path}")
            for n, each in enumerate([values] if is_one else values, 1)
        )
        return
    for number, line in enumerate(lines, 1):
        if line.strip():
            origin = f"line {number} of {path}"
            yield parse_json(line, origin), origin


def read_conversations(path: Path, most: int) -> list[Conversation]:
    """The first so many."""
    found = [_conversation(*record) for record in islice(_records(path), most)]
    if not found:
        raise Error(f"{path} is empty. Give a conversation on each line, like {_EXAMPLE}.")
    return found
