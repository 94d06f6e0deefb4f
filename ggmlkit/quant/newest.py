"""The decoders of types that are newer than the gguf package. Each takes [block, byte].

q1_0    | d | 128 bits |                 a set bit is d, and a clear one -d
q2_0    | d | 64 codes of 2 bits |       (code - 1) * d
nvfp4   | 4 scales | 4 x 8 bytes |       16 floats of 4 bits to each scale, which is an f8_e4m3

A byte of nvfp4 has weight i of its group in its low half, and weight i + 8 in its high half.
"""

import numpy as np

from .codebook import Fp4
from .layout import Bytes, Floats
from .storage import ByteFloat

NVFP4_GROUP = 16
NVFP4_GROUPS = 4  # in a block


def _scale(blocks: Bytes) -> Floats:
    return blocks[:, :2].view("<f2").astype(np.float32)


def q1_0(blocks: Bytes) -> Floats:
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little")
    return np.where(bits, _scale(blocks), -_scale(blocks))


def q2_0(blocks: Bytes) -> Floats:
    codes = blocks[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
    weights: Floats = (codes.reshape(len(blocks), 64).astype(np.float32) - 1) * _scale(blocks)
    return weights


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
