"""The size that a picture is given. Each rounds as its family's processor in transformers does."""

import math
from typing import NamedTuple


class Size(NamedTuple):
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height


def _up_to_multiple(length: float, unit: int) -> int:
    return math.ceil(length / unit) * unit


def _down_to_multiple(length: float, unit: int) -> int:
    return math.floor(length / unit) * unit


def within_areas(size: Size, unit: int, least: int, most: int) -> Size:
    """The nearest whole units, or else the nearest with an area between the two."""
    nearest = Size(*(round(side / unit) * unit for side in size))
    if nearest.area > most:
        shrinking = math.sqrt(size.area / most)
        return Size(*(max(unit, _down_to_multiple(side / shrinking, unit)) for side in size))
    if nearest.area < least:
        growth = math.sqrt(least / size.area)
        return Size(*(_up_to_multiple(side * growth, unit) for side in size))
    return nearest


def filling(size: Size, unit: int, count: int) -> Size:
    """The largest of its proportions that has at most `count` square units."""
    growth = math.sqrt(count * unit**2 / size.area)
    fitted = Size(*(_down_to_multiple(growth * side, unit) for side in size))
    if fitted.area:
        return fitted
    length = unit * min(count, max(size) // min(size))
    return Size(length, unit) if size.width > size.height else Size(unit, length)


def within_edge(size: Size, unit: int, longest: int) -> Size:
    """Shrunk if a side is longer than that, and then grown to whole units."""
    shrinking = max(1.0, max(size) / longest)
    return Size(*(_up_to_multiple(max(1, math.floor(side / shrinking)), unit) for side in size))


def _other_side(size: Size, longer: int) -> int:
    aspect = size.width / size.height
    return int(longer / aspect if size.width >= size.height else longer * aspect)


def _like(size: Size, longer: int, shorter: int) -> Size:
    shorter = max(1, shorter)
    return Size(longer, shorter) if size.width >= size.height else Size(shorter, longer)


def with_edge(size: Size, longest: int, limit: int) -> Size:
    """Its longer side becomes that, and the other even. Then both come within the limit."""
    shorter = _other_side(size, longest)
    size = _like(size, longest, shorter + shorter % 2)
    return size if max(size) <= limit else _like(size, limit, _other_side(size, limit))


def in_tiles(size: Size, tile: int) -> Size:
    longer = _up_to_multiple(max(size), tile)
    return _like(size, longer, _up_to_multiple(max(1, _other_side(size, longer)), tile))
