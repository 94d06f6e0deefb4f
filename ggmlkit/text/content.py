"""A message's content, which is a text or, as transformers has it, a list of parts."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]


def _parts(message: Message) -> list[Any]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "image"


def picture_parts(messages: Sequence[Message]) -> list[Message]:
    return [part for message in messages for part in _parts(message) if _is_picture(part)]


def without_pictures(messages: Sequence[Message]) -> list[Message]:
    """A template is told only that there is one."""

    def bare(message: Message) -> Message:
        parts = [{"type": "image"} if _is_picture(part) else part for part in _parts(message)]
        return {**message, "content": parts} if parts else message

    return list(map(bare, messages))


def plain_texts(messages: Sequence[Message]) -> list[str]:
    return [each["content"] for each in messages if isinstance(each.get("content"), str)]


def in_parts(messages: Sequence[Message]) -> list[Message]:
    def listed(message: Message) -> Message:
        texts = [{"type": "text", "text": text} for text in plain_texts([message])]
        return {**message, "content": texts} if texts else message

    return list(map(listed, messages))
