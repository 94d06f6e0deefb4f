"""A compressed-tensors folder's types, tensors and settings, as transformers and vLLM take them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...checkpoint import Tensor
from ...quant import F32, PLAIN, Array, CodedType, StorageType
from ...quant.streams import GROUPS, StreamType, stream_type
from ...quant.table import float8_rows
from ..reading.documents import Document
from ..safetensors import Planes
from . import fp8, nvfp4
from .gptq import with_zeros
from .library import Library
from .parts import NotRead, Parts, unpack_bits

FP8 = "fp8"
_FORMATS = (
    "pack-quantized",
    "nvfp4-pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
)
_WRAPPERS = r".*(model|backbone)\."
_ROUTED = re.compile(r"\.experts\.\d+\.")
_BYTE_FLOATS = {"num_bits": 8, "type": "float", "symmetric": True}


# Reading.


def _packed(parts: Parts, name: str, widths: set[int]) -> Tensor:
    """Codes and zeros are stored with half their range added. Zeros are packed down the columns."""
    packed = parts.take(f"{name}_packed", "i32", dimensions=(2,))
    scales = parts.take(f"{name}_scale", dimensions=(2,))
    shape = tuple(parts.take(f"{name}_shape", "i64", "i32").numpy().ravel()[:3].tolist())
    parts.require(len(shape) == 2 and shape[0] == packed.shape[0] == scales.shape[0], name)
    fitting = [
        bits for bits in widths if 0 < bits <= 8 and -(-shape[1] * bits // 32) == packed.width
    ]
    parts.require(len(fitting) == 1, name)
    bits = fitting[0]
    groups = np.arange(shape[1]) // -(-shape[1] // scales.width)
    if f"{name}_g_idx" in parts.tensors:
        groups = parts.take(f"{name}_g_idx", "i32", "i64").numpy()
    else:
        parts.require(shape[1] % scales.width == 0, name)
    parts.require(
        groups.shape == shape[1:] and groups.min() >= 0 and groups.max() < scales.width, name
    )
    stored = None
    if f"{name}_zero_point" in parts.tensors:
        stored = parts.take(f"{name}_zero_point", "i32")
    parts.require(stored is None or stored.shape == (-(-shape[0] * bits // 32), scales.width), name)

    def zeros(start: int, stop: int) -> Array:
        assert stored
        return unpack_bits(stored.numpy().T, bits).T[start:stop]

    def codes(start: int, stop: int) -> Array:
        return unpack_bits(packed.raw(start, stop), bits)[:, : shape[1]]

    return with_zeros(shape, bits, codes, scales.rows, zeros if stored else None, groups)


def read(parts: Parts, settings: Document) -> None:
    groups = [
        settings.section("config_groups").section(name)
        for name in settings.section("config_groups").values
    ]
    schemes = [group.section("weights") for group in groups]
    layouts = [each.get("format", "dense") for each in (settings, *groups)]
    unknown = [layout for layout in layouts if layout not in _FORMATS]
    if unknown:
        raise NotRead(f"by compressed-tensors in its {unknown[0]:.40} format")
    if settings.section("sparsity_config").get("format", "dense") != "dense" or settings.get(
        "transform_config", {}
    ):
        raise NotRead("by compressed-tensors, with sparse storage or transforms")
    nvfp4.read_compressed(parts)
    for name in parts.stems("_packed"):
        parts.put(name, _packed(parts, name, {scheme.get("num_bits", 8) for scheme in schemes}))
    fp8.read_scaled(
        parts, [size for scheme in schemes for size in scheme.items("block_structure", int)][:2]
    )


# Writing.


def _kind(outtype: str, group: int, width: int, floats: StorageType) -> CodedType:
    if outtype == FP8:
        return float8_rows(width)
    return stream_type(int(outtype.removeprefix("int")), group, floats, symmetric=True)


def _planes(name: str, matrix: Tensor) -> Planes:
    kind = matrix.storage
    if isinstance(kind, StreamType):
        return {"q": (f"{name}_packed", PLAIN["i32"]), "d": (f"{name}_scale", kind.scale_type)}
    return {"q": (name, PLAIN["f8_e4m3"]), "d": (f"{name}_scale", F32)}


def shapes(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each packed matrix has its own beside it."""
    packed = {name: each for name, each in tensors.items() if isinstance(each.storage, StreamType)}
    return {
        f"{name}_shape": Tensor.of(np.array(each.shape, "<i8")) for name, each in packed.items()
    }


def _scheme(kind: StorageType) -> dict[str, Any]:
    """vLLM runs experts in FP8 only if their inputs are rounded to it too."""
    if isinstance(kind, StreamType):
        grouping = {"strategy": "group", "group_size": kind.block}
        weights = {"num_bits": kind.code_bits, "type": "int", "symmetric": True, **grouping}
        return {"format": "pack-quantized", "weights": weights}
    return {
        "format": "float-quantized",
        "weights": _BYTE_FLOATS | {"strategy": "channel"},
        "input_activations": _BYTE_FLOATS | {"strategy": "token", "dynamic": True},
    }


def _pattern(name: str) -> str:
    """Each loader wraps a model's layers in names of its own, so only what follows those counts."""
    ending = re.sub(_WRAPPERS, "", name.removesuffix(".weight"), count=1)
    escaped = re.sub(r"(?<=experts\\\.)\d+", lambda _: r"\d+", re.escape(ending))
    return f"re:({_WRAPPERS})?{escaped}$"


def _groups(tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """transformers takes the first group that names any experts for that of the routed ones."""
    groups: dict[str, dict[str, Any]] = {}
    quantised = (name for name, tensor in tensors.items() if tensor.storage.quantised)
    for name in sorted(quantised, key=lambda name: not _ROUTED.search(name)):
        scheme = _scheme(tensors[name].storage)
        targets = groups.setdefault(str(scheme), {"targets": [], **scheme})["targets"]
        # vLLM looks experts up under names of its own, whatever the folder calls them.
        pattern = f"re:.*{_ROUTED.pattern}.*" if _ROUTED.search(name) else _pattern(name)
        if pattern not in targets:
            targets.append(pattern)
    first, *others = groups.values()
    return [first, *others] if others else [first | {"targets": ["Linear"]}]


def is_mixed(tensors: Mapping[str, Tensor]) -> bool:
    kinds = {tensor.storage for tensor in tensors.values() if tensor.storage.quantised}
    return len({str(_scheme(kind)) for kind in kinds}) > 1


def config_keys(tensors: Mapping[str, Tensor], towers: Iterable[str]) -> dict[str, Any]:
    """Of the language model's tensors, and the modules beside it."""
    groups = _groups(tensors)
    first, *others = {group["format"] for group in groups}
    floats = [name for name, t in tensors.items() if len(t.shape) == 2 and not t.storage.quantised]
    ignored = [*map(_pattern, ["lm_head", *floats])]
    ignored += [rf"re:(.*\.)?{re.escape(module)}(\..*)?$" for module in towers]
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if others else first,
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(dict.fromkeys(ignored)),
    }
    return {"quantization_config": settings}


LIBRARY = Library(
    outtypes=("int4", "int8", FP8),
    groups=GROUPS,
    usual_group=128,
    kind=_kind,
    planes=_planes,
    prefers_one_type=True,  # transformers decodes all by one when it is asked to dequantise
    needs_codes=True,
)
