"""nvfp4, which is newer than the gguf package: | 4 scales | 4 x 8 bytes |

Each scale is an f8_e4m3, and has 16 floats of 4 bits. A byte has weight i of its group in its low
half, and weight i + 8 in its high half.
"""

import numpy as np

from .codebook import Fp4
from .layout import Bytes, Floats
from .storage import ByteFloat

NVFP4_GROUP = 16
NVFP4_GROUPS = 4  # in a block


def nvfp4_scales() -> Floats:
    """For each byte, half its value, as the codes are twice theirs. ggml takes NaN for 0."""
    values = ByteFloat("f8_e4m3", 1, 1, exponent_bits=4).values
    return (np.nan_to_num(abs(values)) / 2).astype(np.float32)


def nvfp4(blocks: Bytes) -> Floats:
    pairs = blocks[:, NVFP4_GROUPS:].reshape(len(blocks), NVFP4_GROUPS, NVFP4_GROUP // 2)
    codes = np.array(Fp4().values, np.float32)[np.concatenate([pairs & 15, pairs >> 4], axis=2)]
    weights: Floats = codes * nvfp4_scales()[blocks[:, :NVFP4_GROUPS, None]]
    return weights


def as_nvfp4(codes: Bytes, scales: Bytes) -> Bytes:
    """Rows of blocks from rows in which neighbours share a byte, as folders have them."""
    groups = codes.reshape(-1, NVFP4_GROUP // 2)
    nibbles = np.stack([groups & 15, groups >> 4], axis=2).reshape(-1, 2, NVFP4_GROUP // 2)
    pairs = (nibbles[:, 0] | nibbles[:, 1] << 4).reshape(-1, NVFP4_GROUPS * NVFP4_GROUP // 2)
    blocks = np.concatenate([scales.reshape(-1, NVFP4_GROUPS), pairs], axis=1)
    return blocks.reshape(len(codes), -1)
