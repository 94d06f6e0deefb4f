"""The families, which are found by listing this package and its folders."""

import pkgutil
from functools import cache
from importlib import import_module

from ..nn import Architecture

Family = type[Architecture]


def _is_family(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Architecture) and "name" in vars(value)


@cache
def families() -> dict[str, Family]:
    """Each class with a `name` of its own."""
    package = import_module(__package__)
    found = {}
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for family in filter(_is_family, vars(import_module(module.name)).values()):
            found[family.name] = family
    return dict(sorted(found.items()))
