"""GPTQ and AWQ.

Both keep a matrix transposed, in 32-bit words: value = scale * (code - zero), for groups of inputs.

          qweight                  qzeros                    scales
GPTQ      [in * bits / 32, out]    [groups, out * bits / 32] [groups, out]
AWQ       [in, out / 8]            [groups, out / 8]         [groups, out]

GPTQ's g_idx gives each input's group. AWQ shuffles the codes of a word.
"""

import numpy as np

from ...checkpoint import Tensor
from ...checkpoint.readings import GPTQ_1, GPTQ_2
from ...quant import Array
from ..reading.documents import Document
from .parts import NotRead, Parts, Rows, floats, integers, unpack_bits

_ZERO_OFFSETS = {GPTQ_1: 1, GPTQ_2: 0}
SAMPLE_ROWS = 256
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight codes lies


def _words(tensor: Tensor) -> Array:
    return tensor.raw(0, tensor.source.count).view("<u4")


def with_zeros(
    shape: tuple[int, ...], bits: int, codes: Rows, scales: Rows, zeros: Rows | None, groups: Array
) -> Tensor:
    """`groups` has each column's. Without `zeros` they are all the middle code."""
    size = int(np.sum(groups == 0))
    middle = 1 << bits - 1

    def centred(start: int, stop: int) -> Array:
        return codes(start, stop).astype(np.int16) - (
            zeros(start, stop)[:, groups] if zeros else middle
        )

    if not size or not np.array_equal(groups, np.arange(len(groups)) // size):  # act-order
        return floats(
            shape,
            f"int{bits}_act_order",
            bits,
            lambda a, b: centred(a, b) * scales(a, b)[:, groups],
        )
    if zeros is None:
        return integers(shape, bits, centred, scales, None, size)
    return integers(shape, bits, codes, scales, lambda a, b: -scales(a, b) * zeros(a, b), size)


def _columns(tensor: Tensor) -> Rows:
    size = tensor.storage.size
    return lambda a, b: (
        tensor.storage.decode(tensor.raw(0, tensor.shape[0])[:, a * size : b * size]).T
    )


def _take(parts: Parts, stem: str) -> list[Tensor]:
    words = [parts.take(f"{stem}.{name}", "i32", dimensions=(2,)) for name in ("qweight", "qzeros")]
    return [*words, parts.take(f"{stem}.scales", dimensions=(2,))]


def _gptq(parts: Parts, stem: str, settings: Document, zero_offset: int) -> Tensor:
    packed, stored_zeros, scales = _take(parts, stem)
    count, rows = scales.shape
    bits = 32 * stored_zeros.width // rows
    parts.require(
        2 <= bits <= 8 and packed.width == rows and stored_zeros.shape == (count, rows * bits / 32),
        stem,
    )
    width = 32 * packed.shape[0] // bits
    size = settings.get("group_size", -1)
    listed = None
    if f"{stem}.g_idx" in parts.tensors:
        listed = parts.take(f"{stem}.g_idx", "i32", "i64").numpy()
    groups = listed
    if groups is None:
        groups = np.arange(width) // (size if size > 0 else width)
    parts.require(
        groups.shape == (width,) and groups.min() >= 0 and groups.max() == count - 1, stem
    )

    def zeros(start: int, stop: int) -> Array:
        first = start // 32  # 32 numbers are whole words
        numbers = unpack_bits(_words(stored_zeros)[:, first * bits : -(-stop // 32) * bits], bits)
        found: Array = (numbers[:, start - 32 * first : stop - 32 * first].T + zero_offset) & (
            1 << bits
        ) - 1
        return found

    def codes(start: int, stop: int) -> Array:
        return unpack_bits(_words(packed)[:, start:stop].T, bits)

    symmetric = (zeros(0, rows) == 1 << bits - 1).all()
    return with_zeros(
        (rows, width), bits, codes, _columns(scales), None if symmetric else zeros, groups
    )


def _evident_version(parts: Parts, settings: Document, stem: str) -> str | None:
    """The version by which the weights of one matrix lie around zero, if they clearly do."""
    means = {}
    for version, offset in _ZERO_OFFSETS.items():
        trial = Parts(parts.tensors, ())
        packed, stored_zeros, scales = _take(trial, stem)
        bits = 32 * stored_zeros.width // scales.width
        if settings.get("sym", False) and 2 <= bits <= 8:
            if (unpack_bits(_words(stored_zeros)[:1], bits) + offset == 1 << bits - 1).all():
                return version
            continue
        matrix = _gptq(Parts(parts.tensors, ()), stem, settings, offset)
        count = min(SAMPLE_ROWS, packed.width)
        steps = np.abs(_columns(scales)(0, count)).mean()
        means[version] = abs(matrix.rows(0, count).mean() / (steps or 1))
    near = [version for version, mean in means.items() if mean < 0.25]
    return near[0] if len(near) == 1 else None


def _version(parts: Parts, settings: Document, stated: str) -> str:
    """Tools have written one version under the other's name."""
    chosen = [reading for reading in parts.readings if reading in _ZERO_OFFSETS]
    stems = parts.stems(".qweight")
    if chosen or not stems:
        return chosen[0] if chosen else stated
    evident = _evident_version(parts, settings, stems[0])
    version = evident or stated
    if version != stated:
        parts.notes.append(
            f"its config says {stated}, but its zero points are those of {version}, and are read "
            "so. --reading chooses."
        )
    if evident != stated:
        parts.doubts += _ZERO_OFFSETS.keys() - {version}
    return version


def read_gptq(parts: Parts, settings: Document) -> None:
    stated = settings.get("checkpoint_format", settings.get("format", GPTQ_1))
    if stated not in _ZERO_OFFSETS or settings.get("is_marlin_format", False):
        raise NotRead("by GPTQ, in the layout of a GPU kernel such as Marlin")
    offset = _ZERO_OFFSETS[_version(parts, settings, stated)]
    for stem in parts.stems(".qweight"):
        parts.put(f"{stem}.weight", _gptq(parts, stem, settings, offset))


def _awq_rows(tensor: Tensor) -> Rows:
    def rows(start: int, stop: int) -> Array:
        numbers = unpack_bits(_words(tensor)[:, start // 8 : -(-stop // 8)], 4)
        ordered = numbers.reshape(len(numbers), -1, 8)[..., _AWQ_ORDER].reshape(len(numbers), -1)
        return ordered.T[start % 8 :][: stop - start]

    return rows


def read_awq(parts: Parts, settings: Document) -> None:
    layout = settings.get("version", settings.get("format", "gemm")).lower()
    if layout != "gemm" or settings.get("bits", settings.get("w_bit", 4)) != 4:
        raise NotRead(f"by AWQ in its {layout:.20} layout, and ggmlkit reads 4 bits in gemm")
    for stem in parts.stems(".qweight"):
        packed, zeros, scales = _take(parts, stem)
        (count, rows) = scales.shape
        width = packed.shape[0]
        parts.require(
            8 * packed.width == rows
            and zeros.shape == (count, packed.width)
            and width % count == 0,
            stem,
        )
        groups = np.arange(width) // (width // count)
        matrix = with_zeros(
            (rows, width), 4, _awq_rows(packed), _columns(scales), _awq_rows(zeros), groups
        )
        parts.put(f"{stem}.weight", matrix)
