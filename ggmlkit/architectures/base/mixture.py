"""A feed-forward of many experts, of which a router chooses a few for each token."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from ...graph.ops import Combine, Gate, Node, Route, SwiGlu
from ...registry import Tensor
from ...registry.stacks import fused, reshaped, rows_of, stack, unstack
from .architecture import Values
from .decoder import Decoder
from .keys import Keys
from .packing import Packing, Tensors
from .settings import SettingError, setting
from .weights import Layer, Shape, Weight

MAX_EXPERTS = 1024
GATE_UP = "ffn_gate_up_exps"


def _halves(both: Tensor) -> list[Tensor]:
    """Two stacks from one in which each expert has its gate rows and then its up rows."""
    count = both.shape[1] // 2
    return [stack([rows_of(each, range(first, first + count)) for each in unstack(both)]) for first in (0, count)]


def _fuse(gate: Tensors, up: Tensors) -> Tensor:
    return stack([fused(pair) for pair in zip(gate, up)])


class Mixture(Decoder):
    hf_experts: ClassVar[str] = "mlp.experts"
    hf_router: ClassVar[str] = "mlp.gate"
    hf_matrices: ClassVar[Mapping[str, str]] = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
    hf_aliases = {"num_local_experts": "num_experts"}
    hf_harmless: ClassVar[tuple[str, ...]] = ("router_aux_loss_coef", "router_jitter_noise")  # for training only
    gguf_defaulted: ClassVar[tuple[str, ...]] = ("feed_forward_length",)

    expert_count: int = setting(gguf=True, hf="num_experts")
    expert_used_count: int = setting(gguf=True, hf="num_experts_per_tok")
    expert_feed_forward_length: int = setting(
        gguf=True, hf="moe_intermediate_size", default=lambda config: config.feed_forward_length
    )
    # Whether the chosen experts' shares are made to add up to 1. llama.cpp has it fixed for each architecture.
    expert_weights_norm: bool = setting(default=True)
    fused_experts: bool = setting(default=False, by_tensors=True)  # gate and up are one tensor

    def check(self) -> None:
        super().check()
        if self.expert_count > MAX_EXPERTS:
            raise SettingError(f"the config has {self.expert_count:,} experts, and ggmlkit takes {MAX_EXPERTS:,}")
        if self.expert_used_count > self.expert_count or (self.expert_count and not self.expert_used_count):
            raise SettingError(f"the router cannot choose {self.expert_used_count} of {self.expert_count} experts")

    def is_sparse(self, index: int) -> bool:
        return self.expert_count > 0

    def share_in_use(self, name: str) -> float:
        return super().share_in_use(name) * (self.expert_used_count / self.expert_count if "_exps." in name else 1)

    # The table of weights.

    def layer_weights(self, index: int) -> list[Weight]:
        rows, dense = super().layer_weights(index), self.feed_forward_weights()
        return [*(row for row in rows if row not in dense), *self.expert_weights()] if self.is_sparse(index) else rows

    def expert_shapes(self) -> dict[str, Shape]:
        width, hidden = self.embedding_length, self.expert_feed_forward_length
        return {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}

    def expert_weights(self, *, bias: bool = False) -> list[Weight]:
        count, shapes = self.expert_count, self.expert_shapes()
        hidden, width = shapes["gate"]
        shapes = {"gate_up": (2 * hidden, width), "down": shapes["down"]} if self.fused_experts else shapes
        return [
            Weight("ffn_gate_inp", (count, width), self.hf_router, bias=bias),
            *(Weight(f"ffn_{role}_exps", (count, *shape)) for role, shape in shapes.items()),
            *(Weight(f"ffn_{role}_exps", (count, rows), suffix=".bias") for role, (rows, _) in shapes.items() if bias),
        ]

    def layer_packings(self, index: int) -> list[Packing]:
        return super().layer_packings(index) + (self.expert_packings() if self.is_sparse(index) else [])

    def expert_packings(self) -> list[Packing]:
        """A matrix for each expert, as most are published, or stacks, as transformers and MLX hold them."""
        ours = tuple(f"{row.name}.weight" for row in self.expert_weights() if len(row.shape) == 3)
        count, shapes = self.expert_count, self.expert_shapes()
        hidden, width = shapes["gate"]
        apart = {
            f"{self.hf_experts}.{expert}.{self.hf_matrices[role]}.weight": shape
            for role, shape in shapes.items()
            for expert in range(count)
        }

        def from_apart(matrices: Tensors) -> Tensors:
            gate, up, down = (matrices[first : first + count] for first in range(0, len(matrices), count))
            return [_fuse(gate, up), stack(down)] if self.fused_experts else [stack(gate), stack(up), stack(down)]

        def to_apart(stacks: Tensors) -> Tensors:
            separate = [*_halves(stacks[0]), stacks[1]] if self.fused_experts else stacks
            return [matrix for each in separate for matrix in unstack(each)]

        def from_stacked(stacks: Tensors) -> Tensors:
            return stacks if self.fused_experts else [*_halves(stacks[0]), stacks[1]]

        def to_stacked(stacks: Tensors) -> Tensors:
            return stacks if self.fused_experts else [_fuse(unstack(stacks[0]), unstack(stacks[1])), stacks[2]]

        stacked = {
            f"{self.hf_experts}.gate_up_proj": (count, 2 * hidden, width),
            f"{self.hf_experts}.down_proj": (count, width, hidden),
        }
        block = self.hf_experts.removesuffix("experts")
        of_mlx = {f"{block}switch_mlp.{role}_proj.weight": (count, *shape) for role, shape in shapes.items()}
        return [
            Packing(ours, apart, from_apart, to_apart),
            Packing(ours, stacked, from_stacked, to_stacked),
            Packing(ours, of_mlx, lambda stacks: from_apart([matrix for each in stacks for matrix in unstack(each)])),
        ]

    # The forward pass.

    def feed_forward(self, x: Node, w: Layer) -> Node:
        return self.experts(x, self.route(x, w), w) if self.is_sparse(w.index) else super().feed_forward(x, w)

    def route(self, x: Node, w: Layer) -> Route:
        gains = np.ones(self.expert_count, np.float32)
        return Route(w.linear(x, "ffn_gate_inp"), self.expert_used_count, self.expert_weights_norm, gains)

    def experts(self, x: Node, route: Node, w: Layer) -> Node:
        if self.fused_experts:
            gate, up = w.experts(x, route, GATE_UP).split(*[self.expert_feed_forward_length] * 2)
        else:
            gate, up = (w.experts(x, route, name) for name in ("ffn_gate_exps", "ffn_up_exps"))
        return Combine(w.experts(self.expert_activation(gate, up), route, "ffn_down_exps"), route)

    def expert_activation(self, gate: Node, up: Node) -> Node:
        return SwiGlu(gate, up)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        keys.expect("expert_weights_norm", self.expert_weights_norm)
        fused_experts = any(name.endswith(f"{GATE_UP}.weight") for name in tensors)
        return super().from_gguf(keys, tensors) | ({"fused_experts": fused_experts} if self.expert_count else {})


class WithSharedExpert(Mixture):
    """One more expert serves every token, through a gate of its own."""

    expert_shared_feed_forward_length: int = setting(
        gguf=True, hf="shared_expert_intermediate_size", default=lambda config: config.feed_forward_length
    )

    def expert_weights(self, *, bias: bool = False) -> list[Weight]:
        width, hidden = self.embedding_length, self.expert_shared_feed_forward_length
        return [
            *super().expert_weights(),
            Weight("ffn_gate_inp_shexp", (1, width), "mlp.shared_expert_gate"),
            Weight("ffn_gate_shexp", (hidden, width), "mlp.shared_expert.gate_proj"),
            Weight("ffn_down_shexp", (width, hidden), "mlp.shared_expert.down_proj"),
            Weight("ffn_up_shexp", (hidden, width), "mlp.shared_expert.up_proj"),
        ]

    def experts(self, x: Node, route: Node, w: Layer) -> Node:
        shared = SwiGlu(x @ w["ffn_gate_shexp"], x @ w["ffn_up_shexp"]) @ w["ffn_down_shexp"]
        return Gate(shared, x @ w["ffn_gate_inp_shexp"]) + super().experts(x, route, w)

    def from_gguf(self, keys: Keys, tensors: dict[str, Tensor]) -> Values:
        """Older files have the gate as a vector."""
        gates = {name: tensor for name, tensor in tensors.items() if name.endswith("ffn_gate_inp_shexp.weight")}
        tensors |= {name: reshaped(gate, (1, gate.width)) for name, gate in gates.items() if len(gate.shape) == 1}
        return super().from_gguf(keys, tensors)
