"""The families, which are found by listing the folder above."""

import pkgutil
from functools import cache
from importlib import import_module

from .architecture import Architecture

Family = type[Architecture]
PACKAGE = __name__.rsplit(".", 2)[0]


@cache
def families() -> dict[str, Family]:
    """Each class with `names` of its own, in any file of the package."""
    found = {}
    for module in pkgutil.iter_modules(import_module(PACKAGE).__path__):
        if not module.ispkg:
            for value in vars(import_module(f".{module.name}", PACKAGE)).values():
                if isinstance(value, type) and issubclass(value, Architecture) and "names" in vars(value):
                    found[value.names.ours] = value
    return dict(sorted(found.items()))
