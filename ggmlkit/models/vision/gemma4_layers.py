"""The modules that only Gemma 4's tower has."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...checkpoint.stacks import rearranged
from ...graph import ops
from ...graph.ops import Node
from ...nn import Block, Module, Packing, Weight, Weights
from ...nn.norms import UnlearnedRmsNorm
from ...nn.packing import Tensors
from ...nn.patch_layers import ANGLES, PatchAttention, PatchEmbedding, given
from ...nn.weights import Shape

LIMITS = ("input_min", "input_max", "output_min", "output_max")
LINEAR = ".linear"  # a folder has each matrix in a module that may clip


class ClippingWeights(Weights):
    def _clipped(self, x: Node, stem: str) -> Node:
        if f"{stem}_min" not in self:
            return x
        return ops.Clamp(x, self.values(f"{stem}_min").item(), self.values(f"{stem}_max").item())

    def linear(self, x: Node, name: str) -> Node:
        product = super().linear(self._clipped(x, f"{name}.input"), name)
        return self._clipped(product, f"{name}.output")


def _in_shape(shape: Shape, tensors: Tensors) -> Tensors:
    return [replace(tensor, shape=shape) for tensor in tensors]


class ClippedBlock(Block):
    """Each matrix has limits for what it takes and gives. A folder has them as scalars."""

    def _limits(self) -> dict[str, str]:
        return {
            f"{row.name}.{limit}": f"{row.hf.removesuffix(LINEAR)}.{limit}"
            for row in super().weights()
            if row.hf and row.hf.endswith(LINEAR)
            for limit in LIMITS
        }

    def weights(self) -> list[Weight]:
        return [*super().weights(), *(Weight(name, (1,), suffix="") for name in self._limits())]

    def packings(self) -> list[Packing]:
        limits = self._limits()
        scalars: dict[str, Shape] = dict.fromkeys(limits.values(), ())
        return [Packing(tuple(limits), scalars, partial(_in_shape, (1,)), partial(_in_shape, ()))]


class CentredPatches(PatchEmbedding):
    """It takes values from -1 to 1. A folder's matrix has each pixel's colours together."""

    def packings(self) -> list[Packing]:
        width, _, size, _ = shape = self.kernel.shape
        flat = (width, 3 * size * size)

        def by_colour(matrix: Tensors) -> Tensors:
            return [rearranged(matrix, shape, lambda x: x.reshape(width, -1, 3).swapaxes(1, 2))]

        def by_pixel(kernel: Tensors) -> Tensors:
            return [rearranged(kernel, flat, lambda x: np.moveaxis(x, 1, 3))]

        theirs = {"patch_embedder.input_proj.weight": flat}
        return [Packing(("patch_embd.weight",), theirs, by_colour, by_pixel)]

    def product(self, x: Node, w: Weights) -> Node:
        return super().product(ops.Bias(x * 2, np.full(x.width, -1, np.float32)), w)


@dataclass(frozen=True, kw_only=True)
class AxialAttention(PatchAttention):
    """Each half of a head is turned by itself, along one axis. Its values have a norm too."""

    eps: float

    def project(self, x: Node, w: Weights) -> Sequence[Node]:
        q, k, v = super().project(x, w)
        return q, k, UnlearnedRmsNorm(self.heads.size, self.eps)(v, w)

    def position(self, x: Node, norm: Module, w: Weights) -> Node:
        half = self.heads.size // 2
        tables = given(ANGLES, self.heads.size, w).split(half // 2, half // 2)
        first, second = (
            ops.Rope(part, table, half, halves=True)
            for part, table in zip(norm(x, w).split(half, half), tables)
        )
        return ops.Join(first, second, x.width // self.heads.size)


@dataclass(frozen=True)
class Standardise(Module):
    width: int
    hf_tower: str

    def weights(self) -> list[Weight]:
        names = ("std_bias", "std_scale")
        return [
            Weight(f"v.{name}", (self.width,), self.hf_tower + name, suffix="") for name in names
        ]

    def __call__(self, x: Node, w: Weights) -> Node:
        return ops.Gain(ops.Bias(x, -w.values("v.std_bias")), w.values("v.std_scale"))
