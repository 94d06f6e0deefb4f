"""Folders that another library has quantised.

The several tensors of each matrix become one, of a storage type.
"""

from collections.abc import Callable, Mapping, Sequence

from ...checkpoint import Tensor
from ..reading.documents import Document
from . import bitsandbytes, compressed, fp8, gptq, mlx
from .parts import NotRead, Parts

KEYS = ("quantization", "quantization_config")  # of config.json. The first is MLX's
_READERS: dict[str, Callable[[Parts, Document], None]] = {
    "fp8": fp8.read_fp8,
    "fbgemm_fp8": fp8.read_fp8,
    "modelopt": fp8.read_modelopt,
    "compressed-tensors": compressed.read,
    "bitsandbytes": bitsandbytes.read,
    "gptq": gptq.read_gptq,
    "awq": gptq.read_awq,
    "mlx": mlx.read,
}

__all__ = ["KEYS", "NotRead", "method_of", "read", "settings_of"]


def settings_of(config: Document) -> Document | None:
    return next((config.section(key) for key in KEYS if key in config), None)


def method_of(settings: Document) -> str:
    """MLX names none, and neither did bitsandbytes and modelopt at first."""
    if "quant_algo" in settings:
        unnamed = "modelopt"
    elif "group_size" in settings:
        unnamed = "mlx"
    elif "load_in_8bit" in settings:
        unnamed = "bitsandbytes"
    else:
        unnamed = "another library"
    return settings.get("quant_method", unnamed).lower()


def read(tensors: Mapping[str, Tensor], settings: Document, readings: Sequence[str]) -> Parts:
    """Raises `NotRead` for a method or a variant of one that ggmlkit does not know."""
    method = method_of(settings)
    if method not in _READERS:
        raise NotRead(f"by {method:.40}, and ggmlkit reads {', '.join(_READERS)}")
    parts = Parts(tensors, readings)
    _READERS[method](parts, settings)
    return parts
