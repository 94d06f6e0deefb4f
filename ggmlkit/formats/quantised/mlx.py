"""MLX's affine quantisation: value = scale * code + bias, for groups of each row."""

from ...checkpoint import Tensor
from ...checkpoint.sources import Planes
from ...quant import HF_MXFP4, Array
from ..reading.documents import Document
from . import nvfp4
from .parts import NotRead, Parts, integers, unpack_bits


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

    def codes(start: int, stop: int) -> Array:
        return unpack_bits(packed.raw(start, stop), bits)

    return integers(shape, bits, codes, scales.rows, biases.rows, group)


def read(parts: Parts, settings: Document) -> None:
    """A matrix may have settings of its own, under its name."""
    for stem in parts.stems(".scales"):
        own = settings.section(stem) if isinstance(settings.values.get(stem), dict) else settings
        parts.put(f"{stem}.weight", _matrix(parts, stem, own))
