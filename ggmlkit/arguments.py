"""The types of a public function's arguments, checked against its annotations as leniently as
Python's own do.
"""

import inspect
import os
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from numbers import Real
from types import UnionType
from typing import Any, TypeVar, cast

from .errors import ArgumentError

Function = TypeVar("Function", bound=Callable[..., Any])
_IN_WORDS = {
    int: "a whole number", float: "a number", str: "text", os.PathLike: "a path",
    type(None): "None", Mapping: "a dict", Sequence: "a list", Iterable: "a list", list: "a list",
    tuple: "a pair", Callable: "a function",
}  # fmt: skip


def _kinds(annotation: Any) -> list[Any]:
    origin = typing.get_origin(annotation)
    if origin in (UnionType, typing.Union):
        return [kind for option in typing.get_args(annotation) for kind in _kinds(option)]
    return [origin or annotation]


def _fits(value: object, kind: Any) -> bool:
    if kind is int:
        return hasattr(value, "__index__") or (isinstance(value, Real) and value % 1 == 0)
    if kind in (Sequence, Iterable):
        return isinstance(value, Iterable)
    if kind is float:
        return hasattr(value, "__float__")
    return kind in (bool, Any) or not isinstance(kind, type) or isinstance(value, kind)


def require(name: str, value: Any, annotation: Any) -> Any:
    """The value, as an int if it is to be a whole number."""
    kinds = _kinds(annotation)
    for kind in kinds:
        if _fits(value, kind):
            return int(value) if kind is int else value
    wanted = dict.fromkeys(_IN_WORDS.get(kind) or f"a {kind.__name__}" for kind in kinds)
    raise ArgumentError(f"{name} cannot be {value!r:.40}. Give {' or '.join(wanted)}.")


def checked(function: Function) -> Function:
    """None stands for an argument's default."""
    signature = inspect.signature(function)
    plain = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.annotation is not parameter.empty
        and parameter.kind is not parameter.VAR_KEYWORD
    }

    @wraps(function)
    def checking(*arguments: Any, **keywords: Any) -> Any:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{function.__qualname__}: {error}. See its help().") from None
        for name in plain.keys() & bound.arguments.keys():
            value = bound.arguments[name]
            default = plain[name].default
            if value is None and default is not inspect.Parameter.empty:
                bound.arguments[name] = default
            else:
                bound.arguments[name] = require(name, value, plain[name].annotation)
        return function(*bound.args, **bound.kwargs)

    return cast(Function, checking)


def token_ids(tokens: Iterable[Any]) -> list[int]:
    ids = list(tokens)
    for token in ids:
        if not hasattr(token, "__index__") or getattr(token, "ndim", 0) > 0:
            raise ArgumentError(
                f"{token!r:.40} is no token id. Give one text, or one list of whole numbers."
            )
    return [int(token) for token in ids]


def texts(name: str, given: str | Iterable[str]) -> tuple[str, ...]:
    """One text counts as a list of one."""
    items = [given] if isinstance(given, str) else given
    return tuple(require(name, item, str) for item in items)
