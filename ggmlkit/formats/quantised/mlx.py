"""MLX's affine quantisation: value = scale * code + bias, for groups of each row."""

from ...quant import Array
from ...registry import Tensor
from ..reading.documents import Document
from .parts import NotRead, Parts, integers, unpack_bits


def _matrix(parts: Parts, stem: str, settings: Document) -> Tensor:
    if (mode := settings.get("mode", "affine")) != "affine":
        raise NotRead(f"by MLX in its {mode:.20} mode, and ggmlkit reads affine")
    packed, bits = parts.take(f"{stem}.weight", "u32", dimensions=(2, 3)), settings.size("bits")
    scales, biases = parts.take(f"{stem}.scales"), parts.take(f"{stem}.biases")
    shape, group = (*packed.shape[:-1], 32 * packed.width // bits), settings.size("group_size")
    parts.require(bits <= 8 and scales.shape == biases.shape == (*shape[:-1], shape[-1] / group), stem)

    def codes(start: int, stop: int) -> Array:
        return unpack_bits(packed.raw(start, stop), bits)

    return integers(shape, bits, codes, scales.rows, biases.rows, group)


def read(parts: Parts, settings: Document) -> None:
    """A matrix may have settings of its own, under its name."""
    for stem in parts.stems(".scales"):
        own = settings.section(stem) if isinstance(settings.values.get(stem), dict) else settings
        parts.put(f"{stem}.weight", _matrix(parts, stem, own))
