"""bitsandbytes: nf4 and fp4, whose blocks run across rows, and int8 with a scale a row."""

import math
import re

import numpy as np

from ...checkpoint import Tensor
from ...quant import PLAIN, Array
from ..reading.documents import Document
from .parts import NotRead, Parts, Rows, floats, integers

_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)")
LONGEST_STATE = 4096


def _flat(tensor: Tensor, first: int, stop: int) -> Array:
    return tensor.storage.decode(tensor.raw(0, tensor.source.count).reshape(1, -1))[0, first:stop]


def _peaks(parts: Parts, name: str, state: Document, count: int) -> Rows:
    """For a range of blocks. Double quantisation keeps them as bytes, in blocks of their own."""
    if "nested_blocksize" not in state:
        stored = parts.take(f"{name}.absmax")
        parts.require(stored.size == count, name)
        return lambda first, stop: _flat(stored, first, stop)
    codes = parts.take(f"{name}.absmax", "u8")
    size = state.size("nested_blocksize")
    table, scales = (
        parts.take(f"{name}.nested_{part}").numpy().ravel() for part in ("quant_map", "absmax")
    )
    parts.require((codes.size, len(table), len(scales)) == (count, 256, -(-count // size)), name)
    offset = np.float32(state.need("nested_offset", float))
    return lambda first, stop: (
        table[_flat(codes, first, stop)] * scales[np.arange(first, stop) // size] + offset
    )


def _four_bits(parts: Parts, name: str, kind: str) -> Tensor:
    described = parts.take(f"{name}.quant_state.bitsandbytes__{kind}", "u8")
    state = Document.parse(
        _flat(described, 0, LONGEST_STATE).tobytes().decode(errors="replace"), described.source_name
    )
    shape = tuple(state.items("shape", int))
    size = state.size("blocksize")
    packed = parts.take(name, *PLAIN)
    table = parts.take(f"{name}.quant_map").numpy().ravel()
    count = math.prod(shape)
    parts.require(
        len(shape) > 1
        and min(shape) > 0
        and packed.nbytes == (count + 1) // 2
        and len(table) == 16,
        name,
    )
    peaks = _peaks(parts, name, state, -(-count // size))
    pairs = np.stack([table.repeat(16), np.tile(table, 16)], 1)

    def values(start: int, stop: int) -> Array:
        first = start * shape[-1]
        end = stop * shape[-1]
        data = packed.raw(0, packed.source.count).reshape(-1)[first // 2 : (end + 1) // 2]
        # The high half of a byte comes first.
        units = pairs[data].ravel()[first % 2 :][: end - first]
        scales = peaks(first // size, -(-end // size))[
            np.arange(first, end) // size - first // size
        ]
        result: Array = (units * scales).reshape(stop - start, -1)
        return result

    return floats(shape, kind, 4.5, values)


def _eight_bits(parts: Parts, stem: str) -> Tensor:
    codes = parts.take(f"{stem}.weight", "i8", dimensions=(2,))
    peaks = parts.take(f"{stem}.SCB")
    parts.require(peaks.size == codes.shape[0], stem)
    if (
        f"{stem}.weight_format" in parts.tensors
        and parts.take(f"{stem}.weight_format", "u8").numpy().any()
    ):
        raise NotRead("by bitsandbytes, in the tile order of a GPU")
    return integers(
        codes.shape,
        8,
        codes.rows,
        lambda a, b: _flat(peaks, a, b)[:, None] / 127,
        None,
        codes.width,
    )


def read(parts: Parts, settings: Document) -> None:
    for found in filter(None, map(_STATE.fullmatch, list(parts.tensors))):
        parts.put(found[1], _four_bits(parts, found[1], found[2]))
    for stem in parts.stems(".SCB"):
        parts.put(f"{stem}.weight", _eight_bits(parts, stem))
