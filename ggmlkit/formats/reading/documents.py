"""JSON files, and typed access to keys and values from any file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ...checkpoint import File
from ...errors import DamagedError
from .cursor import MAX_HEADER_BYTES
from .opening import open_file
from .plain_text import decode_text

T = TypeVar("T")
_KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
}


def whole(file: File) -> bytes:
    if file.size > MAX_HEADER_BYTES:
        raise file.damaged(
            f"it has {file.size:,} bytes, and the limit for its kind is {MAX_HEADER_BYTES:,}"
        )
    return file.head(file.size)


def to_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def parse_json(text: str, origin: object) -> Any:
    try:
        values = json.loads(text)
        # Half a surrogate pair is no text, and cannot be written again.
        if "\\ud" in text or "\\uD" in text:
            json.dumps(values, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise DamagedError(
            f"{origin} is not valid JSON: {error}. Repair it, or take a sound copy."
        ) from None
    return values


def read_json(path: Path) -> Any:
    return parse_json(decode_text(whole(File.open(path)), path), path)


class Document:
    """Keys and values from a file. A value of the wrong type is an error that names both."""

    def __init__(self, values: Mapping[Any, Any], origin: object) -> None:
        self.values = values
        self.origin = origin

    @classmethod
    def parse(cls, text: str, origin: object) -> "Document":
        values = parse_json(text, origin)
        if not isinstance(values, dict):
            raise DamagedError(f"{origin} holds no JSON object. Take a sound copy.")
        return cls(values, origin)

    @classmethod
    def of(cls, file: File) -> "Document":
        return cls.parse(decode_text(whole(file), file.path), file.path)

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Document":
        return cls({}, path) if optional and not path.exists() else cls.of(open_file(path))

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def wrong(self, key: str, expected: str) -> DamagedError:
        found = f"is {self.values[key]!r:.40}" if key in self else "is missing"
        return DamagedError(
            f"{self.origin}: {key} {found}, and must be {expected}. Correct the file."
        )

    def need(self, key: str, kind: type[T]) -> T:
        value: Any = self.values.get(key)
        if kind is float and type(value) is int and abs(value) < 1e38:
            value = float(value)
        elif kind is int and type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not kind:
            raise self.wrong(key, _KIND_NAMES.get(kind, "an object"))
        return value

    def get(self, key: str, default: T) -> T:
        return self.need(key, type(default)) if key in self else default

    def maybe(self, key: str, kind: type[T]) -> T | None:
        return self.need(key, kind) if key in self else None

    def size(self, key: str, default: int | None = None) -> int:
        value = self.need(key, int) if default is None else self.get(key, default)
        if value <= 0:
            raise self.wrong(key, "above zero")
        return value

    def items(self, key: str, kind: type[T]) -> list[T]:
        """A list of one kind of value; a single value counts as a list of one."""
        value = self.values.get(key)
        if isinstance(value, list):
            values = value
        elif value is None:
            values = []
        else:
            values = [value]
        kinds = set(map(type, values))
        if (kind is float and int in kinds) or (kind is int and float in kinds):
            return [Document({key: item}, self.origin).need(key, kind) for item in values]
        if not kinds <= {kind}:
            raise self.wrong(key, f"a list, each item {_KIND_NAMES.get(kind, 'an object')}")
        return values

    def section(self, key: str) -> "Document":
        return Document(self.get(key, {}), self.origin)

    def sections(self, key: str) -> list["Document"]:
        return [Document(values, self.origin) for values in self.items(key, dict)]

    def scalars(self) -> dict[str, Any]:
        return {
            key: value for key, value in self.values.items() if isinstance(value, int | float | str)
        }
