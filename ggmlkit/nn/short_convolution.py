"""A gated convolution over the last few tokens, in place of attention."""

from dataclasses import dataclass

import numpy as np

from ..checkpoint.views import View
from ..graph import ops
from ..graph.ops import Node
from ..quant import Floats
from .blocks import Module
from .weights import Weight, Weights


def taps_weight(
    name: str, hf: str, channels: int, taps: int, view: View | None = None, *, bias: bool = False
) -> Weight:
    return Weight(name, (channels, taps), hf, view, bias, hf_shape=(channels, 1, taps))


def taps_of(w: Weights, name: str) -> Floats:
    """As `ops.Convolution` takes them."""
    return np.ascontiguousarray(w.values(name).T)


def convolved(x: Node, w: Weights, name: str, *, activated: bool = True) -> Node:
    bias = w.values(f"{name}.bias") if f"{name}.bias" in w else None
    return ops.Convolution(x, taps_of(w, name), bias, activated)


@dataclass(frozen=True)
class ShortConvolution(Module):
    width: int
    taps: int
    bias: bool

    def weights(self) -> list[Weight]:
        width = self.width
        return [
            Weight("shortconv.in_proj", (3 * width, width), "conv.in_proj", bias=self.bias),
            taps_weight("shortconv.conv", "conv.conv", width, self.taps, bias=self.bias),
            Weight("shortconv.out_proj", (width, width), "conv.out_proj", bias=self.bias),
        ]

    def __call__(self, x: Node, w: Weights) -> Node:
        in_gate, out_gate, values = w.linear(x, "shortconv.in_proj").split(*[self.width] * 3)
        mixed = convolved(ops.Times(in_gate, values), w, "shortconv.conv", activated=False)
        return w.linear(ops.Times(out_gate, mixed), "shortconv.out_proj")
