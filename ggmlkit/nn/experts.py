"""A feed-forward of many experts, of which a router chooses a few for each token."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..checkpoint import Tensor
from ..checkpoint.stacks import fused, held, rows_of, stack, transposed_stack, unstack
from ..graph.ops import Combine, Gate, Node, ReluSquared, Route, SwiGlu
from .blocks import Composite, Module
from .feed_forward import LLAMA_MATRICES, GatedActivation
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


def _transposed(tensors: Tensors) -> Tensors:
    return [transposed_stack(each) for each in tensors]


class Routing(NamedTuple):
    """How a router departs from a softmax over all the experts. `ops.Route` has the details."""

    sigmoid: bool = False
    bias: Weight | None = None
    scale: float = 1.0  # of every share
    groups: int = 1
    used_groups: int = 1


def choice_bias(count: int, hf: str) -> Weight:
    return Weight("exp_probs_b.bias", (count,), hf, suffix="")


@dataclass(frozen=True, kw_only=True)
class Experts(Module):
    count: int
    used: int
    width: int
    hidden: int
    normalised: bool  # the chosen experts' shares add up to 1
    routing: Routing = field(default_factory=Routing)
    fused: bool = False  # gate and up are one tensor
    bias: bool = False
    activation: GatedActivation = SwiGlu
    hf_router: str = "mlp.gate"
    hf_experts: str = "mlp.experts"
    hf_matrices: tuple[str, ...] = LLAMA_MATRICES
    hf_stacks: bool = False  # transformers takes only two stacks, and not a matrix for each
    mlx_experts: str = "mlp.switch_mlp"
    mlx_matrices: tuple[str, ...] = LLAMA_MATRICES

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
        rows = [router, *stacks, self.routing.bias]
        return [replace(row, order=Order.EXPERTS) for row in rows if row]

    # The forward pass.

    def __call__(self, x: Node, w: Weights) -> Node:
        return self.mix(x, self.route(x, w), w)

    def route(self, x: Node, w: Weights) -> Route:
        logits = w.name("ffn_moe_logits", w.linear(x, "ffn_gate_inp"))
        sigmoid, bias, scale, *groups = self.routing
        gains = np.full(self.count, scale, np.float32)
        biases = w.values(bias.name) if bias and bias.name in w else None
        return Route(logits, self.used, self.normalised, gains, sigmoid, biases, *groups)

    def mix(self, x: Node, route: Node, w: Weights) -> Node:
        return w.name("ffn_moe_out", Combine(self.results(x, route, w), route))

    def results(self, x: Node, route: Node, w: Weights) -> Node:
        if self.fused:
            gate, up = w.experts(x, route, GATE_UP).split(self.hidden, self.hidden)
        else:
            gate = w.experts(x, route, "ffn_gate_exps")
            up = w.experts(x, route, "ffn_up_exps")
        return w.experts(self.activation(gate, up), route, "ffn_down_exps")

    # The ways in which folders hold them.

    def packings(self) -> list[Packing]:
        if self.hf_stacks:
            return [self.stacked(), self.apart(), self.as_in_mlx()]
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
        roles = ("gate_up", "down") if self.fused else tuple(self.shapes)
        return tuple(f"ffn_{role}_exps.weight" for role in roles)

    def _from_matrices(self, matrices: Tensors) -> Tensors:
        starts = range(0, len(matrices), self.count)
        roles = [matrices[start : start + self.count] for start in starts]
        if self.fused:
            return [_fuse(roles[0], roles[1]), stack(roles[2])]
        return [stack(role) for role in roles]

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

    def stacked_and_transposed(self) -> Packing:
        """The same with each matrix as [in, out]."""
        plain = self.stacked()
        theirs = {name: (count, b, a) for name, (count, a, b) in plain.theirs.items()}

        def unpack(stacks: Tensors) -> Tensors:
            return plain.unpack(_transposed(stacks))

        def pack(stacks: Tensors) -> Tensors:
            assert plain.pack
            held_stacks = [
                stack([held(matrix) for matrix in unstack(each)]) for each in plain.pack(stacks)
            ]
            return _transposed(held_stacks)

        return Packing(plain.ours, theirs, unpack, pack, transposes=True)

    def as_in_mlx(self) -> Packing:
        """A stack for each role."""

        def unpack(stacks: Tensors) -> Tensors:
            return self._from_matrices([matrix for each in stacks for matrix in unstack(each)])

        def pack(stacks: Tensors) -> Tensors:
            return [*_halves(stacks[0]), stacks[1]] if self.fused else stacks

        theirs = {
            f"{self.mlx_experts}.{name}.weight": (self.count, *shape)
            for name, shape in zip(self.mlx_matrices, self.shapes.values())
        }
        return Packing(self._stack_names, theirs, unpack, pack, is_of_mlx=True)


@dataclass(frozen=True, kw_only=True)
class UngatedExperts(Experts):
    """Each has an up matrix, ReLU squared, and a down matrix."""

    hf_matrices: tuple[str, ...] = ("up_proj", "down_proj")
    mlx_matrices: tuple[str, ...] = ("fc1", "fc2")

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"up": (self.hidden, self.width), "down": (self.width, self.hidden)}

    def results(self, x: Node, route: Node, w: Weights) -> Node:
        return w.experts(ReluSquared(w.experts(x, route, "ffn_up_exps")), route, "ffn_down_exps")

    def stacked(self) -> Packing:
        shapes = self.shapes.items()
        theirs = {f"{self.hf_experts}.{role}_proj": (self.count, *shape) for role, shape in shapes}
        return Packing(self._stack_names, theirs, list, list)

    def other_gguf_forms(self) -> list[Packing]:
        return []


@dataclass(frozen=True)
class SharedExpert(Composite):
    """Beside the routed experts, one more serves every token. It may have a gate of its own."""

    routed: Module
    shared: Module
    gate: Weight | None = None

    def weights(self) -> list[Weight]:
        own = [self.gate, *self.shared.weights()]
        return self.routed.weights() + [replace(row, order=Order.EXPERTS) for row in own if row]

    def __call__(self, x: Node, w: Weights) -> Node:
        shared = w.name("ffn_shexp", self.shared(x, w))
        if self.gate:
            shared = Gate(shared, x @ w[self.gate.name])
        return shared + self.routed(x, w)
