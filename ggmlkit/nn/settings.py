"""A field of a config: its type, its key in each format, and its default."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from ..errors import DamagedError
from ..formats.reading.cursor import MAX_LAYERS
from ..formats.reading.documents import Document

MAX_SIZE = 2**31 - 1
MAX_LONG = 2**63 - 1
MAX_FLOAT = 1e38
REQUIRED: Any = object()
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class SettingError(DamagedError):
    """A config's values cannot be. Whose fault that is depends on where they came from."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Correct it at its source.")
        self.cause = cause


def require_known(name: str, values: Iterable[str], known: Collection[str]) -> None:
    for value in values:
        if value not in known:
            raise SettingError(f"{name} cannot be {value!r:.40}, only {', '.join(known)}")


class Declaration(dict[str, Any]):
    """What a class body says of a setting."""


def setting(**stated: Any) -> Any:
    """Declare a field with the keywords of `Setting`.

    A field that is declared again keeps what is not restated.
    """
    return Declaration(stated)


@dataclass(frozen=True)
class Setting:
    name: str
    annotation: Any  # int, float, bool, str, a tuple of one, or dict[str, str]; perhaps `| None`
    gguf: str | bool = False  # its key under the architecture's name; True for the field's own name
    hf: str | None = None  # its key in config.json; a dot leads into a section
    # Where a file has no key: a value, or a function of the fields before it.
    default: Any = REQUIRED
    measured: tuple[str, int] | None = None  # the tensor and axis that tell it, whatever keys say
    by_tensors: bool = False  # no key need store it, since it follows from which tensors a file has
    may_be_zero: bool = False
    is_long: bool = False  # an integer of 64 bits
    noted: bool = False  # its default is a guess, so using it gets a note
    minor: bool = False  # a format that cannot store it gets a warning, and is not refused

    @property
    def gguf_key(self) -> str | None:
        if isinstance(self.gguf, str):
            return self.gguf
        return self.name if self.gguf else None

    @property
    def _kinds(self) -> tuple[Any, ...]:
        if isinstance(self.annotation, UnionType):
            return get_args(self.annotation)
        return (self.annotation,)

    @property
    def optional(self) -> bool:
        return NoneType in self._kinds

    @property
    def is_list(self) -> bool:
        return get_origin(self._kinds[0]) is tuple

    @property
    def kind(self) -> Any:
        """The type of the value, or of each item."""
        return get_args(self._kinds[0])[0] if self.is_list else self._kinds[0]

    def read(self, keys: Document, key: str) -> Any:
        return tuple(keys.items(key, self.kind)) if self.is_list else keys.need(key, self.kind)

    def from_number(self, value: Any) -> Any:
        """Binary headers have no booleans and no None."""
        if value == 0 and self.optional:
            return None
        return bool(value) if self.kind is bool else value

    def parsed(self, value: Any) -> Any:
        """Text from a command line in the field's type.

        What does not parse is left for `checked` to refuse.
        """
        if not isinstance(value, str):
            return value
        if self.is_list and value.lower() not in ("none", "null"):
            return tuple(self._parsed_item(item.strip()) for item in value.split(","))
        return self._parsed_item(value)

    def _parsed_item(self, text: str) -> Any:
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if self.kind not in (int, float):
            return text
        try:
            return self.kind(text)
        except ValueError:
            return text

    def checked(self, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if get_origin(self.kind) is dict:
            return self._checked_texts(value)
        if self.is_list and isinstance(value, tuple | list):
            return tuple(map(self._checked_item, value))
        if self.is_list:
            raise SettingError(f"the config's {self.name} must be a list, not {value!r:.40}")
        return self._checked_item(value)

    def _checked_texts(self, value: Any) -> dict[str, str]:
        if not (isinstance(value, dict) and {*map(type, [*value, *value.values()])} <= {str}):
            raise SettingError(f"the config's {self.name} must be named texts, not {value!r:.40}")
        return dict(value)

    def _is_in_range(self, number: float) -> bool:
        limit = MAX_SIZE if self.kind is int else MAX_FLOAT
        if self.is_long:
            limit = MAX_LONG
        if "layer" in self.name:
            limit = MAX_LAYERS
        return 0 < number <= limit or (number == 0 and self.may_be_zero)

    def _checked_item(self, value: Any) -> Any:
        if type(value) is int and self.kind is float and abs(value) < MAX_FLOAT:
            value = float(value)
        is_number = self.kind in (int, float)
        if type(value) is not self.kind or (is_number and not self._is_in_range(value)):
            raise SettingError(f"the config's {self.name} cannot be {value!r:.40}")
        return value
