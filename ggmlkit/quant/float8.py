"""FP8 with a scale for each row, as compressed-tensors has it. A block is a row:

    | a byte of e4m3 for each weight | d, a float32 |

A code is the value of such a byte.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .layout import Array, Blocks, Bytes, as_brain_float
from .rules import clip, ratio

GREATEST = 448
FINEST_STEP = 2.0**-9


@dataclass(frozen=True, eq=False)
class Float8Rows:
    group: ClassVar[int] = 16  # that calibration takes together
    span: ClassVar[int] = 1
    has_exponents: ClassVar[bool] = False

    block: int
    values: Array  # of each byte

    @property
    def areas(self) -> dict[str, int]:
        return {"q": self.block, "d": 4}

    def as_stored(self, d: Array) -> Array:
        """transformers narrows a scale to the model's own type."""
        return as_brain_float(d)

    def nearest(self, x: Array, w: Array | None = None) -> Array:
        step = np.maximum(np.spacing(abs(x)) * 2.0**20, FINEST_STEP)
        return clip(np.rint(x / step) * step, -GREATEST, GREATEST)

    def rule(self, x: Array, w: Array | None = None) -> Blocks:
        d = self.as_stored(abs(x).max(axis=(1, 2), keepdims=True) / GREATEST)
        return Blocks(self.nearest(x * ratio(1.0, d)), d)

    def unpack(self, data: Bytes) -> Blocks:
        raw = data.reshape(-1, self.block + 4)
        codes = self.values.take(raw[:, : self.block]).reshape(len(raw), -1, self.group)
        return Blocks(codes, raw[:, self.block :].view("<f4")[..., None])

    def pack(self, blocks: Blocks) -> Bytes:
        """Scaled down so, a float32 has the byte's exponent and fraction as its own."""
        bits = (blocks.codes.astype(np.float32) * 2.0**-120).view(np.uint32).reshape(-1, self.block)
        codes = (bits >> 20 & 0x7F | bits >> 24 & 0x80).astype(np.uint8)
        scales = blocks.d.astype("<f4").reshape(-1, 1).view(np.uint8)
        return np.concatenate([codes, scales], axis=1)
