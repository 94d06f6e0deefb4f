"""The families, which are found by listing this package and its folders."""

import pkgutil
from functools import cache
from importlib import import_module

from ..nn import Architecture
from ..nn.tower import Tower

Family = type[Architecture]


def _is_family(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Architecture) and "name" in vars(value)


@cache
def _all_named() -> list[Family]:
    """Each class with a `name` of its own."""
    package = import_module(__package__)
    found = {}
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for family in filter(_is_family, vars(import_module(module.name)).values()):
            found[family.name] = family
    return [found[name] for name in sorted(found)]


@cache
def families() -> dict[str, Family]:
    """Those that are a model by themselves."""
    return {each.name: each for each in _all_named() if not issubclass(each, Tower)}


@cache
def towers() -> dict[str, type[Tower]]:
    return {each.name: each for each in _all_named() if issubclass(each, Tower)}
