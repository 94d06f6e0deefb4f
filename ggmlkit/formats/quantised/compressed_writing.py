"""A compressed-tensors folder's types, tensors and settings, as transformers and vLLM take them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...checkpoint import Tensor
from ...quant import F32, PLAIN, CodedType, StorageType
from ...quant.streams import GROUPS, StreamType, stream_type
from ...quant.table import float8_rows
from ..safetensors import Planes
from .library import Library

FP8 = "fp8"
_BYTE_FLOATS = {"num_bits": 8, "type": "float", "symmetric": True}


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
    """Each loader wraps a model's layers in names of its own, so only the end of a name counts."""
    ending = re.sub(r"^.*?\b(?=(layers|h)\.\d|\w+$)", "", name.removesuffix(".weight"), count=1)
    escaped = re.sub(r"(?<=experts\\\.)\d+", lambda _: r"\d+", re.escape(ending))
    return rf"re:(.*\.)?{escaped}$"


def config_keys(tensors: Mapping[str, Tensor], towers: Iterable[str]) -> dict[str, Any]:
    """Of the language model's tensors, and the modules beside it."""
    scheme = _scheme(next(each.storage for each in tensors.values() if each.storage.quantised))
    floats = [name for name, t in tensors.items() if len(t.shape) == 2 and not t.storage.quantised]
    ignored = [*map(_pattern, ["lm_head", *floats])]
    ignored += [rf"re:(.*\.)?{re.escape(module)}(\..*)?$" for module in towers]
    settings = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": scheme["format"],
        "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
        "ignore": list(dict.fromkeys(ignored)),
    }
    return {"quantization_config": settings}


# transformers decodes all matrices by one scheme when it is asked to dequantise.
LIBRARY = Library(("int4", "int8", FP8), GROUPS, 128, _kind, _planes, mixes_types=False)
