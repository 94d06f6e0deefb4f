"""A feed-forward of many experts, of which a router chooses a few for each token."""

from dataclasses import dataclass, replace

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.stacks import fused, rows_of, stack, unstack
from ..graph.ops import Combine, Gate, Node, Route, SwiGlu
from .blocks import Module
from .feed_forward import GatedActivation, GatedFeedForward
from .packing import Packing, Tensors
from .weights import Order, Shape, Weight, Weights

GATE_UP = "ffn_gate_up_exps"


def _halves(both: Tensor) -> list[Tensor]:
    """Two stacks from one in which each expert has its gate rows and then its up rows."""
    count = both.shape[1] // 2
    gates = [rows_of(expert, range(count)) for expert in unstack(both)]
    ups = [rows_of(expert, range(count, 2 * count)) for expert in unstack(both)]
    return [stack(gates), stack(ups)]


def _fuse(gates: Tensors, ups: Tensors) -> Tensor:
    return stack([fused(pair) for pair in zip(gates, ups)])


@dataclass(frozen=True, kw_only=True)
class Experts(Module):
    count: int
    used: int
    width: int
    hidden: int
    normalised: bool  # the chosen experts' shares add up to 1
    fused: bool = False  # gate and up are one tensor
    bias: bool = False
    activation: GatedActivation = SwiGlu
    hf_router: str = "mlp.gate"
    hf_experts: str = "mlp.experts"
    hf_matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    mlx_experts: str = "mlp.switch_mlp"

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of one expert's matrices."""
        widening = (self.hidden, self.width)
        return {"gate": widening, "up": widening, "down": widening[::-1]}

    def weights(self) -> list[Weight]:
        shapes = self.shapes
        if self.fused:
            shapes = {"gate_up": (2 * self.hidden, self.width), "down": shapes["down"]}
        stacks = [
            Weight(f"ffn_{role}_exps", (self.count, *shape), share=self.used / self.count)
            for role, shape in shapes.items()
        ]
        if self.bias:
            stacks += [replace(row, shape=row.shape[:2], suffix=".bias") for row in stacks]
        router = Weight("ffn_gate_inp", (self.count, self.width), self.hf_router, bias=self.bias)
        return [replace(row, order=Order.EXPERTS) for row in (router, *stacks)]

    # The forward pass.

    def __call__(self, x: Node, w: Weights) -> Node:
        return self.mix(x, self.route(x, w), w)

    def route(self, x: Node, w: Weights) -> Route:
        logits = w.name("ffn_moe_logits", w.linear(x, "ffn_gate_inp"))
        return Route(logits, self.used, self.normalised, np.ones(self.count, np.float32))

    def mix(self, x: Node, route: Node, w: Weights) -> Node:
        if self.fused:
            gate, up = w.experts(x, route, GATE_UP).split(self.hidden, self.hidden)
        else:
            gate = w.experts(x, route, "ffn_gate_exps")
            up = w.experts(x, route, "ffn_up_exps")
        results = w.experts(self.activation(gate, up), route, "ffn_down_exps")
        return w.name("ffn_moe_out", Combine(results, route))

    # The ways in which folders hold them.

    def packings(self) -> list[Packing]:
        return [self.apart(), self.stacked(), self.as_in_mlx()]

    def other_gguf_forms(self) -> list[Packing]:
        apart = {
            f"ffn_{role}_exps.weight": (self.count, self.hidden, self.width)
            for role in ("gate", "up")
        }
        together = {f"{GATE_UP}.weight": (self.count, 2 * self.hidden, self.width)}
        if self.fused:
            return [Packing(tuple(together), apart, lambda stacks: [_fuse(*map(unstack, stacks))])]
        return [Packing(tuple(apart), together, lambda stacks: _halves(stacks[0]))]

    @property
    def _stack_names(self) -> tuple[str, ...]:
        roles = ("gate_up", "down") if self.fused else ("gate", "up", "down")
        return tuple(f"ffn_{role}_exps.weight" for role in roles)

    def _from_matrices(self, matrices: Tensors) -> Tensors:
        gates = matrices[: self.count]
        ups = matrices[self.count : 2 * self.count]
        downs = matrices[2 * self.count :]
        if self.fused:
            return [_fuse(gates, ups), stack(downs)]
        return [stack(gates), stack(ups), stack(downs)]

    def _to_matrices(self, stacks: Tensors) -> Tensors:
        separate = [*_halves(stacks[0]), stacks[1]] if self.fused else stacks
        return [matrix for each in separate for matrix in unstack(each)]

    def apart(self) -> Packing:
        """A matrix for each expert, as most are published."""
        theirs = {
            f"{self.hf_experts}.{expert}.{name}.weight": shape
            for name, shape in zip(self.hf_matrices, self.shapes.values())
            for expert in range(self.count)
        }
        return Packing(self._stack_names, theirs, self._from_matrices, self._to_matrices)

    def stacked(self) -> Packing:
        """Two stacks, as transformers holds them in memory."""

        def unpack(stacks: Tensors) -> Tensors:
            return stacks if self.fused else [*_halves(stacks[0]), stacks[1]]

        def pack(stacks: Tensors) -> Tensors:
            if self.fused:
                return stacks
            gates, ups, downs = stacks
            return [_fuse(unstack(gates), unstack(ups)), downs]

        theirs = {
            f"{self.hf_experts}.gate_up_proj": (self.count, 2 * self.hidden, self.width),
            f"{self.hf_experts}.down_proj": (self.count, self.width, self.hidden),
        }
        return Packing(self._stack_names, theirs, unpack, pack)

    def as_in_mlx(self) -> Packing:
        """Three stacks."""

        def unpack(stacks: Tensors) -> Tensors:
            return self._from_matrices([matrix for each in stacks for matrix in unstack(each)])

        theirs = {
            f"{self.mlx_experts}.{role}_proj.weight": (self.count, *shape)
            for role, shape in self.shapes.items()
        }
        return Packing(self._stack_names, theirs, unpack)


@dataclass(frozen=True)
class SharedExpert(Module):
    """Beside the routed experts, one more serves every token, through a gate of its own."""

    routed: Experts
    hidden: int

    @property
    def shared(self) -> GatedFeedForward:
        width = self.routed.width
        return GatedFeedForward.of(width, self.hidden, hf="mlp.shared_expert", ending="_shexp")

    def weights(self) -> list[Weight]:
        gate = Weight("ffn_gate_inp_shexp", (1, self.routed.width), "mlp.shared_expert_gate")
        own = [replace(row, order=Order.EXPERTS) for row in (gate, *self.shared.weights())]
        return self.routed.weights() + own

    def packings(self) -> list[Packing]:
        return self.routed.packings()

    def other_gguf_forms(self) -> list[Packing]:
        return self.routed.other_gguf_forms()

    def __call__(self, x: Node, w: Weights) -> Node:
        shared = w.name("ffn_shexp", self.shared(x, w))
        return Gate(shared, x @ w["ffn_gate_inp_shexp"]) + self.routed(x, w)
