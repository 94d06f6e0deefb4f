"""The modules that vision towers share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..checkpoint.stacks import reshaped
from ..graph import ops
from ..graph.ops import Node
from .attention import SelfAttention
from .blocks import Module
from .feed_forward import GatedActivation
from .weights import Weight, Weights

# The inputs of a tower's graph.
PATCHES = "inp_raw"
POSITION_ROWS = "pos_embd"
ANGLES = "angles"
WHOLE_BOUNDS = "bounds"
WINDOW_BOUNDS = "window_bounds"

TANH_GELU = "gelu_pytorch_tanh"
ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    TANH_GELU: partial(ops.Gelu, exact=False),
    "gelu": partial(ops.Gelu, exact=True),
}
GATED_ACTIVATIONS: dict[str, GatedActivation] = {
    TANH_GELU: partial(ops.GeGlu, exact=False),
    "gelu": partial(ops.GeGlu, exact=True),
    "silu": ops.SwiGlu,
}


def given(name: str, width: int, w: Weights) -> Node:
    """An input that all layers share."""
    if name not in w.nodes:
        w.nodes[name] = ops.Input(width, name)
    return w.nodes[name]


@dataclass(frozen=True)
class Mean(Module):
    """Of the patches that make one token."""

    count: int
    gain: float = 1.0

    def __call__(self, x: Node, w: Weights) -> Node:
        return ops.SumOfRuns(x, self.count) * (self.gain / self.count)


@dataclass(frozen=True)
class PatchEmbedding(Module):
    """A convolution whose step is its size is a product with each patch."""

    kernel: Weight
    positions: Weight | None = None  # a learned table, of which the tower gives each patch's row

    def weights(self) -> list[Weight]:
        return [self.kernel, self.positions] if self.positions else [self.kernel]

    def product(self, x: Node, w: Weights) -> Node:
        return x @ reshaped(w["patch_embd"], (self.kernel.shape[0], x.width))

    def __call__(self, x: Node, w: Weights) -> Node:
        x = self.product(x, w)
        if self.kernel.bias:
            x = ops.Bias(x, w.values("patch_embd.bias"))
        return x + given(POSITION_ROWS, x.width, w) if self.positions else x


@dataclass(frozen=True, kw_only=True)
class PatchAttention(SelfAttention):
    """Each patch sees all those within its bounds, ahead as well as behind."""

    bounds: str = WHOLE_BOUNDS

    def __call__(self, x: Node, w: Weights) -> Node:
        q, k, v = self.project(x, w)
        causal = self.attend(x, q, k, v, w)
        mixed = replace(causal, bounds=given(self.bounds, 2, w), is_kept=False)
        return w.linear(w.name("kqv_out", mixed), "attn_out")
