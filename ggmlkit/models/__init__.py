"""The families, one file each. `nn` has what they are made of."""

from .families import Family, families

__all__ = ["Family", "families"]
