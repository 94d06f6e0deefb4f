"""The dense feed-forwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..graph.ops import Node, ReluSquared, SwiGlu
from .blocks import Module
from .weights import Weight, Weights

GatedActivation = Callable[[Node, Node], Node]  # of the gate and of what it lets through
LLAMA_MATRICES = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class FeedForward(Module):
    up: Weight
    down: Weight
    activation: Callable[[Node], Node]

    @classmethod
    def relu_squared(
        cls, width: int, hidden: int, *, hf: str = "mlp", ending: str = "", bias: bool = False
    ) -> "FeedForward":
        up = Weight(f"ffn_up{ending}", (hidden, width), f"{hf}.up_proj", bias=bias)
        down = Weight(f"ffn_down{ending}", (width, hidden), f"{hf}.down_proj", bias=bias)
        return cls(up, down, ReluSquared)

    def weights(self) -> list[Weight]:
        return [self.up, self.down]

    def __call__(self, x: Node, w: Weights) -> Node:
        return w.linear(self.activation(w.linear(x, self.up.name)), self.down.name)


@dataclass(frozen=True)
class GatedFeedForward(Module):
    """Without a matrix for the gate, that is the first half of the up matrix."""

    matrices: Sequence[Weight]
    activation: GatedActivation = SwiGlu
    ending: str = ""  # of the matrices' names, after ffn_gate, ffn_up and ffn_down

    @classmethod
    def of(
        cls,
        width: int,
        hidden: int,
        *,
        hf: str = "mlp",
        ending: str = "",
        bias: bool = False,
        hf_matrices: tuple[str, str, str] = LLAMA_MATRICES,
    ) -> "GatedFeedForward":
        gate, up, down = hf_matrices
        matrices = [
            Weight(f"ffn_gate{ending}", (hidden, width), f"{hf}.{gate}", bias=bias),
            Weight(f"ffn_down{ending}", (width, hidden), f"{hf}.{down}", bias=bias),
            Weight(f"ffn_up{ending}", (hidden, width), f"{hf}.{up}", bias=bias),
        ]
        return cls(matrices, ending=ending)

    @classmethod
    def fused(cls, width: int, hidden: int) -> "GatedFeedForward":
        gate_up = Weight("ffn_up", (2 * hidden, width), "mlp.gate_up_proj")
        return cls([gate_up, Weight("ffn_down", (width, hidden), "mlp.down_proj")])

    def weights(self) -> list[Weight]:
        return list(self.matrices)

    def __call__(self, x: Node, w: Weights) -> Node:
        up = w.linear(x, f"ffn_up{self.ending}")
        if f"ffn_gate{self.ending}" in w:
            gate = w.linear(x, f"ffn_gate{self.ending}")
        else:
            gate, up = up.split(up.width // 2, up.width // 2)
        return w.linear(self.activation(gate, up), f"ffn_down{self.ending}")
