"""A GGUF's `.scale` tensors. Each multiplies a matrix, or has a factor for each of a stack."""

from dataclasses import replace

import numpy as np

from ..checkpoint import Checkpoint, Tensor
from ..checkpoint.names import role
from ..checkpoint.scaled import Scaled, apart
from ..nn import Architecture

# The matrices whose scales llama.cpp applies.
_ROLES = {
    "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "output", "eh_proj",
    "ssm_in", "ssm_out", "ssm_alpha", "ssm_beta", "ffn_gate_up_exps",
    *(f"ffn_{part}{kind}" for part in ("gate", "up", "down") for kind in ("", "_exps", "_shexp")),
}  # fmt: skip


def _matrices(tensor: Tensor) -> int:
    return tensor.shape[0] if len(tensor.shape) == 3 else 1


def fold(config: Architecture, tensors: dict[str, Tensor]) -> None:
    """Put each scale into its matrix, unless the family has it as a weight."""
    for name, matrix in list(tensors.items()):
        stem = name.removesuffix(".weight")
        scale = tensors.get(f"{stem}.scale")
        if len(matrix.shape) < 2 or scale is None or scale.size != _matrices(matrix):
            continue
        input_scale = tensors.pop(f"{stem}.input_scale", None)
        if f"{stem}.scale" not in config.table:
            tensors[name] = Scaled(matrix, tensors.pop(f"{stem}.scale"), input_scale).tensor()


def _unfolded(stem: str, tensor: Tensor, gain: Tensor | None) -> dict[str, Tensor]:
    found = apart(tensor)
    if found is None:
        return {}
    base, factors = found
    scales, input_scales = factors.reshape(_matrices(base), -1, 2).transpose(2, 0, 1)
    if (scales != scales[:, :1]).any():  # it was joined from matrices that had their own
        return {}
    scale = scales[:, 0] * (gain.numpy() if gain else 1)
    tensors = {f"{stem}.weight": base, f"{stem}.scale": Tensor.of(scale)}
    if not np.isnan(input_scales).any():
        tensors[f"{stem}.input_scale"] = Tensor.of(input_scales.max(axis=1))
    return tensors


def for_gguf(model: Checkpoint, config: Architecture) -> Checkpoint:
    """With its scaled matrices as they are stored, wherever llama.cpp can then run them."""
    tensors = dict(model.tensors)
    for name, tensor in model.tensors.items():
        if role(name) in _ROLES - set(config.gguf.unscaled):
            stem = name.removesuffix(".weight")
            tensors |= _unfolded(stem, tensor, model.tensors.get(f"{stem}.scale"))
    return replace(model, tensors=tensors)
