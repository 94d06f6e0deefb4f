"""The families, one file each. `nn` has what they are made of."""

from .families import Family, families, towers

__all__ = ["Family", "families", "towers"]
