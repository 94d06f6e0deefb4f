"""Nemotron 3 with experts. The larger models run them in a narrower space."""

from dataclasses import dataclass, replace

from ...graph.ops import Node
from ...nn import Experts, FeedForward, Module, SharedExpert, Weight, Weights, setting
from ...nn.blocks import Composite
from ...nn.experts import UngatedExperts
from ...nn.mixture import GroupedMixture
from .nemotron_h import NemotronH, pattern_of


@dataclass(frozen=True)
class NarrowExperts(Composite):
    """The router still reads the whole width."""

    experts: Experts
    width: int

    def weights(self) -> list[Weight]:
        router, *others = self.experts.weights()
        shape = (self.experts.width, self.width)
        return [
            replace(router, shape=(self.experts.count, self.width)),
            *others,
            Weight("ffn_latent_down", shape, "mixer.fc1_latent_proj"),
            Weight("ffn_latent_up", shape[::-1], "mixer.fc2_latent_proj"),
        ]

    def __call__(self, x: Node, w: Weights) -> Node:
        mixed = self.experts.mix(x @ w["ffn_latent_down"], self.experts.route(x, w), w)
        return mixed @ w["ffn_latent_up"]


class NemotronHMoe(GroupedMixture, NemotronH):
    name = "nemotron_h_moe"
    hf = NemotronH.hf.extend(
        takes=lambda config: "E" in pattern_of(config),
        defaults={"norm_topk_prob": True, "n_shared_experts": 1},
        aliases=GroupedMixture.hf.aliases,
        harmless=("intermediate_size",),
    )
    gguf = NemotronH.gguf.extend(unadapted=("ffn_latent_down", "ffn_latent_up"))
    feed_forward_letter = "E"
    feed_forward_length: int = setting(hf=None, default=1)
    feed_forward_bias: bool = setting(hf=None)
    leading_dense_layers: int = setting(gguf=False, hf=None)
    expert_shared_feed_forward_length: int = setting(
        gguf=True, hf="moe_shared_expert_intermediate_size"
    )
    expert_width: int | None = setting(gguf="moe_latent_size", hf="moe_latent_size", default=None)

    def check(self) -> None:
        super().check()
        self.feed_forward_length = self.expert_feed_forward_length  # it has no dense feed-forward

    def feed_forward(self, index: int) -> Module:
        width = self.embedding_length
        experts = UngatedExperts(
            count=self.expert_count,
            used=self.expert_used_count,
            width=self.expert_width or width,
            hidden=self.expert_feed_forward_length,
            normalised=self.expert_weights_norm,
            routing=self.routing("mixer.gate"),
            hf_router="mixer.gate",
            hf_experts="mixer.experts",
            mlx_experts="mixer.switch_mlp",
        )
        hidden = self.expert_shared_feed_forward_length
        shared = FeedForward.relu_squared(width, hidden, hf="mixer.shared_experts", ending="_shexp")
        return SharedExpert(NarrowExperts(experts, width) if self.expert_width else experts, shared)
