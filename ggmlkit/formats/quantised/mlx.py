"""MLX's affine quantisation: value = scale * code + bias, for groups of each row."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ...checkpoint import Tensor
from ...checkpoint.sources import Planes
from ...quant import BF16, F16, F32, HF_MXFP4, PLAIN, Array, CodedType, StorageType
from ...quant.streams import GROUPS, StreamType, stream_type
from .. import safetensors
from ..reading.documents import Document
from . import nvfp4
from .library import Library
from .parts import NotRead, Parts, integers, unpack_bits

BITS = (2, 3, 4, 5, 6, 8)

# Reading.


def _mxfp4(parts: Parts, stem: str) -> Tensor:
    """Its bytes are those of a gpt-oss folder."""
    packed = parts.take(f"{stem}.weight", "u32", dimensions=(2, 3))
    scales = parts.take(f"{stem}.scales", "u8")
    shape = (*packed.shape[:-1], 8 * packed.width)
    parts.require(scales.shape == (*shape[:-1], shape[-1] / HF_MXFP4.block), stem)
    areas = {"d": scales.source, "q": packed.source}
    return Tensor(shape, HF_MXFP4, Planes(areas, packed.source.count, scales.width))


def _matrix(parts: Parts, stem: str, settings: Document) -> Tensor:
    mode = settings.get("mode", "affine")
    if mode == "mxfp4":
        return _mxfp4(parts, stem)
    if mode == "nvfp4":
        return nvfp4.blocks(parts, f"{stem}.weight", f"{stem}.scales")
    if mode != "affine":
        raise NotRead(f"by MLX in its {mode:.20} mode, and ggmlkit reads affine, mxfp4 and nvfp4")
    packed = parts.take(f"{stem}.weight", "u32", dimensions=(2, 3))
    bits = settings.size("bits")
    scales = parts.take(f"{stem}.scales")
    biases = parts.take(f"{stem}.biases")
    shape = (*packed.shape[:-1], 32 * packed.width // bits)
    group = settings.size("group_size")
    parts.require(
        bits <= 8 and scales.shape == biases.shape == (*shape[:-1], shape[-1] / group), stem
    )
    floats = scales.storage
    if bits in BITS and group in GROUPS and floats is biases.storage and floats in (F16, BF16, F32):
        areas = {"q": packed.source, "d": scales.source, "m": biases.source}
        kind = stream_type(bits, group, floats, symmetric=False)
        return Tensor(shape, kind, Planes(areas, packed.source.count, scales.width))

    def codes(start: int, stop: int) -> Array:
        return unpack_bits(packed.raw(start, stop), bits)

    return integers(shape, bits, codes, scales.rows, biases.rows, group)


def read(parts: Parts, settings: Document) -> None:
    """A matrix may have settings of its own, under its name."""
    for stem in parts.stems(".scales"):
        own = settings.section(stem) if isinstance(settings.values.get(stem), dict) else settings
        parts.put(f"{stem}.weight", _matrix(parts, stem, own))


# Writing.


def _kind(outtype: str, group: int, _: int, floats: StorageType) -> CodedType:
    return stream_type(int(outtype.removeprefix("int")), group, floats, symmetric=False)


def _planes(name: str, matrix: Tensor) -> safetensors.Planes:
    stem = name.removesuffix(".weight")
    if not isinstance(matrix.storage, StreamType):
        return {"d": (f"{stem}.scales", PLAIN["u8"]), "q": (name, PLAIN["u32"])}
    floats = matrix.storage.scale_type
    return {
        "q": (name, PLAIN["u32"]),
        "d": (f"{stem}.scales", floats),
        "m": (f"{stem}.biases", floats),
    }


def _settings(kind: StorageType) -> dict[str, Any]:
    if isinstance(kind, StreamType):
        return {"group_size": kind.block, "bits": kind.code_bits, "mode": "affine"}
    return {"group_size": kind.block, "bits": 4, "mode": "mxfp4"}


def config_keys(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The commonest type, and each matrix that has another."""
    kinds = {name: each.storage for name, each in tensors.items() if each.storage.quantised}
    if not kinds:
        return {}
    ((usual, _),) = Counter(kinds.values()).most_common(1)
    settings = _settings(usual)
    for name, kind in kinds.items():
        if kind is not usual:
            settings[name.removesuffix(".weight")] = _settings(kind)
    return {"quantization": settings, "quantization_config": settings}


LIBRARY = Library(
    outtypes=tuple(f"int{bits}" for bits in BITS),
    groups=GROUPS,
    usual_group=64,
    kind=_kind,
    planes=_planes,
    header_format="mlx",
    other_holders=(HF_MXFP4,),
)
