"""The number by which ggjt and GGUF files label their mix of types. Nothing is decoded by it."""

from collections import Counter
from collections.abc import Iterable

from ...checkpoint import Checkpoint, Tensor
from ...quant import F32, StorageType
from .target import Request

FILE_TYPES = {
    "f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q4_2": 5, "q4_3": 6, "q8_0": 7, "q5_0": 8, "q5_1": 9,
    "q2_k": 10, "q3_k_s": 11, "q3_k_m": 12, "q3_k_l": 13, "q4_k_s": 14, "q4_k_m": 15, "q5_k_s": 16,
    "q5_k_m": 17, "q6_k": 18, "q2_k_s": 21, "bf16": 32, "q3_k": 12, "q4_k": 15, "q5_k": 17,
    "iq4_nl": 25, "iq4_xs": 30, "mxfp4_moe": 38, "mxfp4": 38, "iq2_xxs": 19, "iq2_xs": 20,
    "iq3_xxs": 23, "iq1_s": 24, "iq3_s": 26, "iq2_s": 28, "iq1_m": 31, "tq1_0": 36, "tq2_0": 37,
    "iq3_xs": 22, "iq3_m": 27, "iq2_m": 29,
    "nvfp4": 39, "q1_0": 40, "q2_0": 41, "f8_e4m3": 42, "unknown": 1024,
}  # fmt: skip
GUESSED = FILE_TYPES["unknown"]


def main_type(tensors: Iterable[Tensor]) -> StorageType:
    """The type of most of the weights."""
    weights: Counter[StorageType] = Counter()
    for tensor in tensors:
        weights[tensor.storage] += tensor.size
    return max(weights, key=weights.__getitem__, default=F32)


def label(checkpoint: Checkpoint, request: Request) -> str:
    name = request.outtype or main_type(checkpoint.tensors.values()).name
    if (name, request.to) == ("q2_k_s", "ggjt3"):
        return "q2_k"
    return name if name in FILE_TYPES else "unknown"
