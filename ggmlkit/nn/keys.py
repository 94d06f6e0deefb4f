"""A file's config keys as a family reads them.

What was not read is known afterwards, so nothing is passed over.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from ..formats.reading.documents import Document

T = TypeVar("T")


class Keys(Document):
    def __init__(
        self, values: Mapping[str, Any], origin: object, defaults: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__({**(defaults or {}), **values}, origin)
        self.stated = values
        self.notes: list[str] = []
        self.unsupported: list[str] = []  # what the keys ask for and the family does not compute
        self.doubts: list[str] = []  # other readings that the file allows
        self._read: set[str] = set()
        self._expected: set[str] = set()
        self._parts: dict[str, Keys] = {}

    def __contains__(self, key: str) -> bool:
        self._read.add(key)
        return super().__contains__(key)

    def need(self, key: str, kind: type[T]) -> T:
        self._read.add(key)
        return super().need(key, kind)

    def items(self, key: str, kind: type[T]) -> list[T]:
        self._read.add(key)
        return super().items(key, kind)

    def part(self, name: str, values: Mapping[str, Any]) -> "Keys":
        """Keys that stand together under a name, such as a section's."""
        if name not in self._parts:
            part = self._parts[name] = Keys(values, self.origin)
            part.notes = self.notes
            part.unsupported = self.unsupported
        return self._parts[name]

    def part_at(self, name: str) -> "Keys":
        return self.part(name, self.get(name, {}))

    def locate(self, path: str) -> tuple["Keys", str]:
        """The keys that hold `section.key`, and its last part."""
        name, dot, key = path.partition(".")
        if not dot:
            return self, path
        return self.part_at(name), key

    def expect(self, key: str, *computed: object) -> None:
        """The first to ask decides, so a family can overrule its base."""
        if key not in self._expected and key in self and self.values[key] not in computed:
            self.refuse(key)
        self._expected.add(key)

    def pass_over(self, keys: Iterable[str]) -> None:
        self._read.update(keys)

    def refuse(self, key: str) -> None:
        self.unsupported.append(
            f"its {key} is {self.values[key]!r:.40}, which ggmlkit does not compute"
        )

    def unread(self) -> Iterator[tuple[str, Any]]:
        yield from ((key, value) for key, value in self.stated.items() if key not in self._read)
        for name, part in self._parts.items():
            yield from ((f"{name}.{key}", value) for key, value in part.unread())
