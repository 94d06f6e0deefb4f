"""The types of one or two bits with a scale for each block. A code is a digit of a byte.

q1_0    | d | 128 digits in base 2 |      -1 or 1
q2_0    | d | 64 digits in base 4 |       -1 to 2
tq2_0   | 256 digits in base 4 | d |      -1 to 1
tq1_0   | 256 digits in base 3 | d |      the same. A byte is a fraction with five such digits
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from .layout import Array, Blocks, Bytes
from .rules import clip

FRACTIONS = 3**5


@dataclass(frozen=True, eq=False)
class Digits:
    group: ClassVar[int] = 16  # that a rule takes together. All have the block's scale
    span: ClassVar[int] = 1
    has_exponents: ClassVar[bool] = False

    name: str
    base: int
    greatest: int  # code
    weights: Array  # [byte, digit], the lowest first: whose it is. -1 stands for a digit of 0
    starts_with_d: bool

    @cached_property
    def block(self) -> int:
        return int(self.weights.max()) + 1

    @property
    def size(self) -> int:
        return len(self.weights) + 2

    @property
    def step(self) -> int:
        """From one code to the next."""
        return 2 if self.base == 2 else 1

    @property
    def offsets(self) -> dict[str, int]:
        return {"d": 0, "q": 2} if self.starts_with_d else {"q": 0, "d": len(self.weights)}

    def as_stored(self, d: Array) -> Array:
        return d.astype(np.float16).astype(np.float32)

    def nearest(self, x: Array, w: Array | None = None) -> Array:
        return np.copysign(1.0, x) if self.base == 2 else clip(np.rint(x), -1, self.greatest)

    @cached_property
    def _codes(self) -> Array:
        """[value of a byte, digit]"""
        numbers = np.arange(256)
        if self.base == 3:
            numbers = numbers * FRACTIONS >> 8
        digits = numbers[:, None] // self.base ** np.arange(self.weights.shape[1]) % self.base
        codes: Array = (digits * self.step - 1).astype(np.int8)
        return codes

    def unpack(self, data: Bytes) -> Blocks:
        raw = data.reshape(-1, self.size)
        d = raw[:, self.offsets["d"] :][:, :2].view("<f2").astype(np.float32)
        stored = self._codes.take(raw[:, self.offsets["q"] :][:, : len(self.weights)], 0)
        places = np.argsort(self.weights.ravel())[-self.block :]
        codes = stored.reshape(len(raw), self.weights.size).take(places, 1)
        return Blocks(codes.reshape(len(raw), self.block // self.group, self.group), d[..., None])

    def pack(self, blocks: Blocks) -> Bytes:
        digits = (blocks.codes.astype(np.int16).reshape(-1, self.block) + 1) // self.step
        stored = digits.take(self.weights, 1) * (self.weights >= 0)
        numbers = stored @ self.base ** np.arange(self.weights.shape[1])
        if self.base == 3:
            numbers = (numbers * 256 + FRACTIONS - 1) // FRACTIONS
        areas = {"d": blocks.d.reshape(-1, 1).astype("<f2").view(np.uint8), "q": numbers}
        return np.concatenate([areas[name].astype(np.uint8) for name in self.offsets], axis=1)


def _apart(first: int, size: int, digits: int) -> Array:
    """Of `size` bytes, in which neighbouring weights are in neighbouring bytes."""
    return np.arange(first, first + size * digits).reshape(digits, size).T


_FIVE_TO_A_BYTE = [_apart(0, 32, 5), _apart(160, 16, 5), np.c_[_apart(240, 4, 4), [-1] * 4]]
DIGITS = [
    Digits("q1_0", 2, 1, np.arange(128).reshape(16, 8), starts_with_d=True),
    Digits("q2_0", 4, 2, np.arange(64).reshape(16, 4), starts_with_d=True),
    Digits("tq1_0", 3, 1, np.concatenate(_FIVE_TO_A_BYTE)[:, ::-1], starts_with_d=False),
    Digits("tq2_0", 4, 1, np.r_[_apart(0, 32, 4), _apart(128, 32, 4)], starts_with_d=False),
]
